#include "text/components.hpp"

#include <cstdint>
#include <utility>

#include "core/error.hpp"
#include "core/parsing.hpp"
#include "text/byte_alphabet.hpp"
#include "text/regex.hpp"
#include "text/unicode.hpp"

namespace rankwise {
namespace {

/// GPT-2's pre-tokenizer: contractions; letters, digits or symbols with one optional leading space; whitespace.
constexpr std::string_view kGpt2SplitPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kPunctuationPattern = R"([!-/:-@\[-`{-~\p{P}])";

/// Calls `visit(type, settings)` for each component. A Sequence lists its members under `list_key`.
template <class Visitor>
void for_each_component(const Json& section, const char* list_key, const Visitor& visit) {
  if (section.is_null()) return;
  const std::string type = section.at("type");
  if (type != "Sequence") return visit(type, section);
  for (const Json& member : section.at(list_key)) for_each_component(member, list_key, visit);
}

Regex read_pattern(const Json& settings) {
  const Json& pattern = settings.at("pattern");
  if (pattern.contains("Regex")) return Regex(pattern.at("Regex").get<std::string>());
  return Regex::make_literal(pattern.at("String").get<std::string>());
}

/// The result is usable as both a `Normalizer` and a `Decoder`.
auto make_replacer(const Json& settings) {
  return [pattern = read_pattern(settings), content = settings.at("content").get<std::string>()](
             std::string& text, bool /*starts_output*/ = false) { text = pattern.replace(text, content); };
}

/// SentencePiece's replacement character for a space, and the scheme by which it is prepended.
struct Metaspace {
  explicit Metaspace(const Json& settings) : replacement(settings.at("replacement")) {
    const bool may_prepend = settings.value("add_prefix_space", true);  // The legacy key.
    scheme = settings.value("prepend_scheme", may_prepend ? "always" : "never");
    require(scheme == "never" || (may_prepend && (scheme == "always" || scheme == "first")),
            "the prepend_scheme {} with add_prefix_space {} is not supported", scheme, may_prepend);
  }

  std::string replacement;
  std::string scheme;
};

Normalizer make_normalizer(const std::string& type, const Json& settings) {
  using enum NormalForm;
  for (const auto& [name, form] : {std::pair{"NFC", nfc}, {"NFD", nfd}, {"NFKC", nfkc}, {"NFKD", nfkd}}) {
    if (type == name) return [form = form](std::string& text) { normalize(text, form); };
  }
  if (type == "Replace") return make_replacer(settings);
  if (type == "Prepend") {
    return [prefix = settings.at("prepend").get<std::string>()](std::string& text) {
      if (!text.empty()) text.insert(0, prefix);
    };
  }
  fail("the normalizer {} is not supported", type);
}

/// Returns true if a part is joined to the previous part, given whether each of them is a delimiter.
using JoinRule = bool (*)(bool previous, bool current);

JoinRule get_join_rule(std::string_view behavior) {
  if (behavior == "Isolated" || behavior == "Removed") return [](bool, bool) { return false; };
  if (behavior == "Contiguous") return [](bool previous, bool current) { return previous == current; };
  if (behavior == "MergedWithPrevious") return [](bool previous, bool current) { return !previous && current; };
  if (behavior == "MergedWithNext") return [](bool previous, bool current) { return previous && !current; };
  fail("the split behavior {} is not supported", behavior);
}

/// Splits at the matches of `pattern` or, with `invert`, at the text between them.
PreTokenizer make_splitter(const Regex& pattern, std::string_view behavior, bool invert = false) {
  return [=, joins = get_join_rule(behavior), removes = behavior == "Removed"](TextSpan span, const SpanSink& next) {
    std::string_view pending;
    bool pending_is_delimiter = false;
    const auto flush = [&] {
      if (!pending.empty() && !(removes && pending_is_delimiter)) next(span.get_subspan(pending));
    };
    pattern.for_each_part(span.text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (!pending.empty() && joins(pending_is_delimiter, is_delimiter)) {
        pending = {pending.data(), pending.size() + part.size()};
      } else {
        flush();
        pending = part;
      }
      pending_is_delimiter = is_delimiter;
    });
    flush();
  };
}

PreTokenizer make_prefixer(const std::string& prefix, bool input_start_only) {
  return [=](TextSpan span, const SpanSink& next) {
    if (span.text.starts_with(prefix) || (input_start_only && !span.starts_input)) return next(span);
    next({prefix + std::string(span.text), span.starts_input});
  };
}

void add_byte_level(const Json& settings, std::vector<PreTokenizer>& steps) {
  if (settings.at("add_prefix_space").get<bool>()) steps.push_back(make_prefixer(" ", false));
  if (settings.value("use_regex", true)) steps.push_back(make_splitter(Regex(kGpt2SplitPattern), "Isolated"));
  steps.emplace_back([alphabet = ByteAlphabet()](TextSpan span, const SpanSink& next) {
    next({alphabet.encode(span.text), span.starts_input});
  });
}

void add_metaspace(const Json& settings, std::vector<PreTokenizer>& steps) {
  const Metaspace metaspace(settings);
  steps.emplace_back(
      [space = Regex::make_literal(" "), mark = metaspace.replacement](TextSpan span, const SpanSink& next) {
        next({space.replace(span.text, mark), span.starts_input});
      });
  if (metaspace.scheme != "never") steps.push_back(make_prefixer(metaspace.replacement, metaspace.scheme == "first"));
  if (settings.value("split", true)) {
    steps.push_back(make_splitter(Regex::make_literal(metaspace.replacement), "MergedWithNext"));
  }
}

PreTokenizer read_splitter(const std::string& type, const Json& settings) {
  if (type == "Split") {
    return make_splitter(read_pattern(settings), settings.at("behavior").get<std::string>(),
                         settings.value("invert", false));
  }
  if (type == "Digits") {
    return make_splitter(Regex(R"(\p{N})"), settings.at("individual_digits").get<bool>() ? "Isolated" : "Contiguous");
  }
  if (type == "Punctuation") return make_splitter(Regex(kPunctuationPattern), settings.value("behavior", "Isolated"));
  fail("the pre-tokenizer {} is not supported", type);
}

void add_template(const Json& settings, SpecialTokenFrame& frame) {
  std::vector<Token> before;
  int sequence_count = 0;
  for (const Json& item : settings.at("single")) {
    if (item.contains("Sequence")) {
      ++sequence_count;
      continue;
    }
    const std::string name = item.at("SpecialToken").at("id");
    for (const Json& token : settings.at("special_tokens").at(name).at("ids")) {
      auto& side = sequence_count == 0 ? before : frame.after;
      side.push_back(token.get<Token>());
    }
  }
  require(sequence_count == 1, "TemplateProcessing must have one Sequence in its template, got {}", sequence_count);
  frame.before.insert(frame.before.begin(), before.begin(), before.end());
}

void decode_byte_token(std::string& token_text, bool /*starts_output*/) {
  if (token_text.size() != 6 || !token_text.starts_with("<0x") || !token_text.ends_with('>')) return;
  const auto byte = parse_number<std::uint8_t>(std::string_view(token_text).substr(3, 2), 16);
  if (byte) token_text.assign(1, static_cast<char>(*byte));
}

Decoder make_decoder(const std::string& type, const Json& settings) {
  if (type == "Replace") return make_replacer(settings);
  if (type == "ByteFallback") return decode_byte_token;
  if (type == "ByteLevel") {
    return [alphabet = ByteAlphabet()](std::string& token_text, bool) { token_text = alphabet.decode(token_text); };
  }
  if (type == "Metaspace") {
    const Metaspace metaspace(settings);
    return [mark = Regex::make_literal(metaspace.replacement), prepends = metaspace.scheme != "never"](
               std::string& token_text, bool starts_output) {
      token_text = mark.replace(token_text, starts_output && prepends ? "" : " ");
    };
  }
  if (type == "Strip") {
    const int start = settings.at("start");
    const int stop = settings.at("stop");
    require(start == 1 && stop == 0, "the decoder Strip with start {} and stop {} is not supported", start, stop);
    return [prefix = settings.at("content").get<std::string>()](std::string& bytes, bool starts_output) {
      if (starts_output && bytes.starts_with(prefix)) bytes.erase(0, prefix.size());
    };
  }
  fail("the decoder {} is not supported", type);
}

}  // namespace

std::vector<Normalizer> read_normalizers(const Json& section) {
  std::vector<Normalizer> steps;
  for_each_component(section, "normalizers", [&](const std::string& type, const Json& settings) {
    steps.push_back(make_normalizer(type, settings));
  });
  return steps;
}

std::vector<PreTokenizer> read_pre_tokenizers(const Json& section) {
  std::vector<PreTokenizer> steps;
  for_each_component(section, "pretokenizers", [&](const std::string& type, const Json& settings) {
    if (type == "ByteLevel") return add_byte_level(settings, steps);
    if (type == "Metaspace") return add_metaspace(settings, steps);
    steps.push_back(read_splitter(type, settings));
  });
  return steps;
}

SpecialTokenFrame read_post_processors(const Json& section) {
  SpecialTokenFrame frame;
  for_each_component(section, "processors", [&](const std::string& type, const Json& settings) {
    if (type == "TemplateProcessing") return add_template(settings, frame);
    require(type == "ByteLevel", "the post-processor {} is not supported", type);  // It changes offsets, not ids.
  });
  return frame;
}

std::vector<Decoder> read_decoders(const Json& section) {
  if (section.is_null()) {
    std::vector<Decoder> decoders;
    decoders.emplace_back([](std::string& token_text, bool starts_output) {
      if (!starts_output) token_text.insert(token_text.begin(), ' ');
    });
    return decoders;
  }
  // Decoding is incremental, so after a step that joins bytes or tokens, only the start of the text can be modified.
  std::vector<Decoder> steps;
  bool has_bytes = false;
  bool fused = false;
  for_each_component(section, "decoders", [&](const std::string& type, const Json& settings) {
    if (type != "Fuse") {
      steps.push_back(make_decoder(type, settings));
      require(type == "Strip" ? fused : !fused && !has_bytes, "the decoder {} is not supported at this position", type);
    }
    has_bytes = has_bytes || type == "ByteFallback";
    fused = fused || type == "Fuse" || type == "ByteLevel";
  });
  return steps;
}

}  // namespace rankwise
