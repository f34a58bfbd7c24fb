#include "chat/jinja/evaluator.hpp"
#include "fuzz/harness.hpp"
#include "text/unicode.hpp"

namespace rankwise {

void fuzz_template(std::string_view bytes) {
  using jinja::Value;
  using jinja::Values;
  const jinja::Node root = jinja::parse(bytes);
  const jinja::Budget budget;
  jinja::Budget::charge(jinja::Budget::kCapacity / 100 * 99);  // Stops non-terminating templates early.
  const auto make_message = [](std::string_view role, std::string_view content) {
    return Value({jinja::to_text("role"), jinja::to_text("content")},
                 {jinja::to_text(role), jinja::to_text(content, jinja::Origin::quoted)});
  };
  const Values messages{make_message("user", " 你好, <s>\n"), make_message("assistant", "<think>a</think>b")};
  const jinja::Variables variables{{"messages", messages},
                                   {"add_generation_prompt", true},
                                   {"bos_token", jinja::Text(U"<s>")},
                                   {"eos_token", jinja::Text(U"</s>")},
                                   {"tools", Values{messages[0]}},
                                   {"n", Index{5}}};
  const std::string text = jinja::to_quoting_text(jinja::render(root, variables)).text;
  if (get_valid_utf8_length(text) != text.size()) throw std::logic_error("the rendering is not UTF-8");
}

}  // namespace rankwise
