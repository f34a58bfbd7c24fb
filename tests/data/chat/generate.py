"""Records transformers' rendering of conversations in each template style, and Jinja2's of random templates."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_template

HERE = Path(__file__).parent


def make_special_tokens(*contents: str, normalized: bool = False, rstrip: bool = False) -> list[AddedToken]:
    return [AddedToken(content, special=True, normalized=normalized, rstrip=rstrip) for content in contents]


CHATML = make_special_tokens("<|im_start|>", "<|im_end|>")
# Each style's tokenizer is one of ../tokenizers, with these tokens added.
STYLES = {
    "smollm2": ("smollm2", CHATML),
    "llama3": ("llama3", make_special_tokens("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")),
    "qwen2.5": ("qwen", make_special_tokens("<|im_start|>", "<|im_end|>", normalized=True)),
    "qwen3": ("qwen", [*CHATML, *(AddedToken(tag, normalized=False) for tag in ("<think>", "</think>"))]),
    "mistral": ("mistral", make_special_tokens("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]")),
    "phi3": ("llama2", make_special_tokens("<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", rstrip=True)),
}


def make_message(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


CALL = {"function": {"arguments": {"city": "Zürich", "days": [1, 2.5, None, True]}, "name": "weather"}}
TOOL = {"function": {"description": 'Says "rain" <or> not', "name": "weather", "parameters": {}}, "type": "function"}
QUESTION = make_message("user", "What is the capital of France?")
CONVERSATIONS: list[tuple[list[dict[str, Any]], dict[str, Any]]] = [
    ([QUESTION], {}),
    ([QUESTION], {"enable_thinking": False, "date_string": "2 Feb 2020"}),
    ([make_message("system", " Be brief.</s>\n"), make_message("user", "\u3000你好 cafe\u0301 😀 {{ x }}\r\n")], {}),
    ([QUESTION, make_message("assistant", "<think>\nEasy.\n</think>\n\nParis. "), make_message("user", "")], {}),
    ([QUESTION, make_message("assistant", "Paris.", reasoning_content="Easy.")], {"add_generation_prompt": False}),
    (
        [
            QUESTION,
            make_message("assistant", "", tool_calls=[CALL]),
            make_message("tool", "wet"),
            make_message("tool", '"cold"'),
        ],
        {"tools": [TOOL]},
    ),
    ([QUESTION, QUESTION, make_message("assistant", "", tool_calls=[CALL, CALL])], {}),
]


def call_or_none(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Exception:
        return None


def record_style(style: str) -> dict[str, Any]:
    base, added = STYLES[style]
    backend_tokenizer = Tokenizer.from_file(str(HERE.parent / "tokenizers" / base / "tokenizer.json"))
    backend_tokenizer.add_tokens(added)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (HERE / f"{style}.jinja").read_text()
    cases = []
    for messages, kwargs in CONVERSATIONS:
        options = {"add_generation_prompt": True, "return_dict": False, **kwargs}
        text = call_or_none(tokenizer.apply_chat_template, messages, tokenize=False, **options)
        ids = call_or_none(tokenizer.apply_chat_template, messages, **options)
        cases.append({"messages": messages, "kwargs": kwargs, "text": text, "ids": ids})
    return {"tokenizer": base, "added_tokens": json.loads(backend_tokenizer.to_str())["added_tokens"], "cases": cases}


# In a rule, «x» is a nonterminal, expanded by the rules named x. Rules are separated by ¦.
GRAMMAR = {
    "int": """0 ¦ 1 ¦ 2 ¦ -1 ¦ 3 ¦ -7 ¦ n ¦ true ¦ «int» + «int» ¦ «int» - «int» * «int» ¦ («int») // «int»
        ¦ «int» % «int» ¦ -«int» ¦ («int») ** 2 ¦ «list»|length ¦ «str»|length ¦ «str»|int ¦ («float»)|int ¦ («int»)|abs
        ¦ («str»).find(«str») ¦ («str»).count('a') ¦ («int» if «bool» else «int») ¦ [«int», «int»]|max""",
    "float": """0.5 ¦ -2.25 ¦ 1e16 ¦ 1e-5 ¦ 3.0 ¦ «int» / «int» ¦ «float» * «int» ¦ «float» - «float» ¦ «float» % «int»
        ¦ («int» + 0.5) // «int» ¦ 2 ** -2 ¦ «str»|float""",
    "str": r"""s ¦ '' ¦ 'a' ¦ "it's" ¦ ' A b\tc-d\n' ¦ '12' ¦ 'é\u4f60\x07\\ \q"' ¦ 'a,' "b,,a" ¦ '1.5'
        ¦ («str» + «str») ¦ («any» ~ «any») ¦ («str» * «int») ¦ «str»|trim ¦ «str»|upper ¦ «str»|title
        ¦ «str»|capitalize
        ¦ («str»).title() ¦ («str»).lower() ¦ («str»).strip(«str») ¦ («str»).lstrip() ¦ («str»).rstrip('a\n')
        ¦ («str»)[«int»:] ¦ («str»)[«int»:«int»:«int»] ¦ («str»)[::-1] ¦ («str»).replace('a', «str»)
        ¦ «str»|replace(',', «int», «int») ¦ «list»|join(«str») ¦ («any»)|string ¦ («any»)|tojson ¦ «str»|reverse
        ¦ «dict»|tojson(indent=«int», sort_keys=true) ¦ «list»|tojson(ensure_ascii=true, separators=(',', ':'))
        ¦ «str»|indent(2, «bool») ¦ '<{}|{}>'.format(«any», «any») ¦ («str»).join(words)""",
    "list": """[] ¦ words ¦ [3, 1, 2,] ¦ [«any»] ¦ [«any», «any»] ¦ («list» + «list») ¦ («list»)[:«int»]
        ¦ («list»)[«int»::«int»] ¦ («str»).split() ¦ («str»).split(',', «int») ¦ («str»).rsplit('a', «int»)
        ¦ («str»).split(none, «int») ¦ «str»|list ¦ range(«int»)|list ¦ range(«int», «int», «int»)|list
        ¦ «list»|select|list ¦ «list»|reject('string')|list ¦ «list»|select('eq', «any»)|list ¦ «list»|reverse|list
        ¦ «list»|map('string')|sort(reverse=«bool») ¦ «list»|map('trim')|unique|list ¦ «dict»|dictsort
        ¦ («dict»).items()|list ¦ «dict»|items|list ¦ («dict»).values()|list
        ¦ rows|selectattr('a', 'gt', «int»)|map(attribute='b.0', default=«int»)|list""",
    "dict": """{} ¦ d ¦ {'b': «any», 'a': «any»} ¦ {«str»: «any», «str»: 1} ¦ dict(d, a=«any»)""",
    "bool": """true ¦ False ¦ «any» == «any» ¦ «any» != «any» ¦ «int» < «int» <= «float» ¦ «str» >= «str»
        ¦ «list» < «list» ¦ «str» in «str» ¦ «any» not in «list» ¦ «str» in «dict» ¦ not «any»
        ¦ «bool» and «bool» or «bool»
        ¦ («any») is «test» ¦ («any») is not «test» ¦ («str»).startswith(«str») ¦ («str»).endswith(('a', 'c'))
        ¦ («int») is divisibleby 3 ¦ («int») is odd""",
    "test": """defined ¦ undefined ¦ none ¦ string ¦ number ¦ integer ¦ float ¦ boolean ¦ mapping ¦ iterable ¦ sequence
        ¦ true ¦ false ¦ sameas(false)""",
    "any": """none ¦ missing ¦ d.a ¦ d.z ¦ («int») ¦ («float») ¦ «str» ¦ «list» ¦ «dict» ¦ («bool») ¦ («any»,)
        ¦ («any» or «any») ¦ («any» and «any») ¦ («any» if «any») ¦ («list»)[«int»] ¦ («dict»)[«str»] ¦ («any»).a
        ¦ («dict»).get(«str», «any») ¦ («dict»).get('b') ¦ «list»|first ¦ «list»|last ¦ («any»)|default(«any», «bool»)
        ¦ («any» + «any»)""",
    "trim": "¦ ¦ - ¦ +",
    "open": "{%«trim»",
    "close": "«trim»%}",
    "gap": "¦ ⏎ ¦ ␣␣ ¦ ⏎␣␣ ¦ ␣⏎⏎ ¦ a␣ ¦ ⏎{␣}⏎",
    "text": "«gap»«statement»«gap» ¦ «text»«text»",
    "pass": """«text» ¦ «text»{{ loop.index, loop.revindex0, loop.last, loop.previtem }} ¦ {{ n }}«text»{{ n }}
        ¦ {% if «bool» %}{% break %}{% endif %}«text» ¦ {% if loop.first %}{% continue %}{% endif %}«text»""",
    "statement": """{{ n }} ¦ {{- n -}} ¦ {{ box.n }} ¦ {#«trim» note «trim»#} ¦ «open» set n = «int» «close»
        ¦ «open» set box.n = box.n + 1 «close» ¦ {% set n, s = «int», «str» %} ¦ {{ m(«int») }}{{ m(b=n, a=1) }}
        ¦ «open» if «bool» «close»«text»«open» elif n «close»«text»«open» else «close»«text»«open» endif «close»
        ¦ «open» for item in «list» «close»«pass»«open» else «close»«text»«open» endfor «close»
        ¦ {% for k, n in {'a': 1, 'b': 5}.items() if n > («int») %}«pass»{% endfor %}
        ¦ «open» set s «close»«text»«open» endset «close»{{ s|length }}""",
    "template": """{% set box = namespace(n=0) %}{% macro m(a, b=a + 1) %}«gap»{{ a, b, words }}{% endmacro %}«text»""",
    "expression": "{{ «int» }} ¦ {{ «str» }} ¦ {{ «list» }} ¦ {{ «bool» }} ¦ {{ «any» }}",
}
VARIABLES = {
    "n": 5,
    "s": " banana, Split\r\n",
    "words": ["b", "A", "a"],
    "d": {"a": [1, {"a": None}], "b": "x"},
    "rows": [{"a": 1, "b": [7]}, {"a": 4, "b": []}, {"a": -2, "b": "xy"}],
}


def expand_rule(name: str, depth: int, rng: random.Random) -> str:
    """At depth 0 it picks a terminal rule, or the first rule if there is none, so that expansion terminates."""
    rules = [rule.strip() for rule in GRAMMAR[name].split("¦")]
    terminal_rules = [rule for rule in rules if "«" not in rule] or rules[:1]
    rule = rng.choice(rules if depth > 0 else terminal_rules)
    parts = rule.replace("»", "«").split("«")
    text = "".join(expand_rule(part, depth - 1, rng) if i % 2 else part for i, part in enumerate(parts))
    return text.replace("⏎", "\n").replace("␣", " ")


def record_random_templates(count: int, seed: int) -> list[tuple[str, str | None]]:
    """Returns pairs of a template and its rendering, or None where Jinja2 fails."""
    rng = random.Random(seed)
    sources = [expand_rule("expression", rng.randint(2, 4), rng) for _ in range(count)]
    sources += [expand_rule("template", rng.randint(3, 5), rng) for _ in range(count // 8)]
    render = lambda source: compile_template(source).render(VARIABLES)  # noqa: E731
    return [(source, call_or_none(render, source)) for source in dict.fromkeys(sources)]


def main() -> None:
    styles = {style: record_style(style) for style in STYLES}
    (HERE / "styles.json").write_text(json.dumps(styles, ensure_ascii=False, separators=(",", ":")) + "\n")
    cases = ",\n".join(json.dumps(case, ensure_ascii=False) for case in record_random_templates(800, seed=1))
    (HERE / "random.json").write_text(f'{{"variables": {json.dumps(VARIABLES)}, "cases": [\n{cases}]}}\n')


if __name__ == "__main__":
    main()
