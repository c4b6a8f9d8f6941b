#include "core/yaml.h"

#include <yaml.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "core/text_file.h"
#include "core/utf8.h"

namespace cinch {
namespace {

using Kind = SettingsNode::Kind;

constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxValues = 20000;
constexpr std::string_view kStandardTag = "tag:yaml.org,2002:";

// libyaml takes only printable UTF-8, but a path may hold any byte. So each byte from 0x80 on passes through the parser
// as a private-use character, which is the byte plus this.
constexpr char32_t kCarrier = 0x10fe00;

std::string with_carriers(std::string_view text) {
  std::string carried;
  for (const uint8_t byte : text) append_character(byte < 0x80 ? byte : kCarrier + byte, carried);
  return carried;
}

std::string without_carriers(std::string_view carried) {
  std::string text;
  for (const char32_t code : code_points(carried)) {
    if (code >= kCarrier + 0x80 && code <= kCarrier + 0xff) {
      text += static_cast<char>(code - kCarrier);
    } else {
      append_character(code, text);
    }
  }
  return text;
}

std::string text_of(const yaml_char_t* text) { return text == nullptr ? "" : reinterpret_cast<const char*>(text); }

// Builds the tree from the parser's events: libyaml's own tree accepts repeated keys and cyclic aliases, and does not
// merge.
class TreeBuilder {
 public:
  TreeBuilder(std::string_view yaml, std::string name, bool numbered_lines)
      : name_(std::move(name)), numbered_lines_(numbered_lines) {
    while (!yaml.empty()) lines_.push_back(take_line(yaml));
  }

  SettingsNode take() { return root_ ? std::move(*root_) : node(Kind::Null, {}); }

  void handle(const yaml_event_t& event) {
    if (event.type == YAML_ALIAS_EVENT) add_alias(event);
    if (event.type == YAML_SCALAR_EVENT) add_scalar(event);
    if (event.type == YAML_SEQUENCE_START_EVENT) {
      const auto& list = event.data.sequence_start;
      open(Kind::List, event, list.anchor, list.tag, list.style == YAML_BLOCK_SEQUENCE_STYLE);
    }
    if (event.type == YAML_MAPPING_START_EVENT) {
      const auto& map = event.data.mapping_start;
      open(Kind::Map, event, map.anchor, map.tag, map.style == YAML_BLOCK_MAPPING_STYLE);
    }
    if (event.type == YAML_SEQUENCE_END_EVENT || event.type == YAML_MAPPING_END_EVENT) close();
  }

  [[noreturn]] void refuse(size_t line, const std::string& problem) const {
    const bool quotes = numbered_lines_ && line < lines_.size() && !lines_[line].empty();
    throw InputError("{}: not valid YAML: {}{}", origin(line), quotes ? "in '" + printable(lines_[line]) + "', " : "",
                     problem);
  }

 private:
  struct Open {
    SettingsNode node;
    std::string anchor;
    size_t indent = 0;                // The least that a value's further lines may have.
    std::optional<SettingsNode> key;  // Of a map, while its value is awaited.
    bool key_merges = false;
    std::optional<size_t> merge_at;  // The child that is the value of `<<`.
  };

  std::string origin(size_t line) const { return numbered_lines_ ? fmt::format("{}:{}", name_, line + 1) : name_; }
  SettingsNode node(Kind kind, const yaml_mark_t& mark) const { return {.kind = kind, .origin = origin(mark.line)}; }
  size_t indent() const { return open_.empty() ? 0 : open_.back().indent; }

  // Without its prefix, or empty. Any but the standard ones asks for something that would not be done, as !include.
  std::string checked_tag(const yaml_char_t* given, const yaml_mark_t& mark) const {
    static const std::set<std::string> known{"str", "int", "float", "bool", "null", "seq", "map", "merge"};
    const std::string tag = text_of(given);
    if (tag.empty() || tag == "!") return tag.empty() ? "" : "str";
    std::string name = tag.starts_with(kStandardTag) ? tag.substr(kStandardTag.size()) : "";
    if (known.contains(name)) return name;
    throw InputError("{}: cinch does not know the YAML tag {}; write the value itself", origin(mark.line),
                     printable(tag));
  }

  void add_alias(const yaml_event_t& event) {
    const std::string name = text_of(event.data.alias.anchor);
    const auto found = anchors_.find(name);
    if (found == anchors_.end()) {
      refuse(event.start_mark.line,
             fmt::format("the alias *{} has no finished anchor before it; put a pattern in quotes", name));
    }
    admit(found->second, open_.size());
    add(found->second, "");
  }

  // The standard demands it, and libyaml does not. An unclosed quote would take in all settings up to the next quote.
  void check_quote_is_indented(const yaml_event_t& event) const {
    for (size_t line = event.start_mark.line + 1; line <= event.end_mark.line && line < lines_.size(); ++line) {
      if (lines_[line].find_first_not_of(' ') >= indent()) continue;
      refuse(event.start_mark.line, "the quote is not closed; close it, or indent the lines that carry it on");
    }
  }

  void add_scalar(const yaml_event_t& event) {
    static const std::set<std::string> nulls{"", "~", "null", "Null", "NULL"};
    const auto& given = event.data.scalar;
    if (given.style == YAML_SINGLE_QUOTED_SCALAR_STYLE || given.style == YAML_DOUBLE_QUOTED_SCALAR_STYLE) {
      check_quote_is_indented(event);
    }
    const std::string tag = checked_tag(given.tag, event.start_mark);
    const bool is_plain = given.style == YAML_PLAIN_SCALAR_STYLE && tag.empty();
    SettingsNode scalar = node(Kind::Scalar, event.start_mark);
    scalar.text = without_carriers({reinterpret_cast<const char*>(given.value), given.length});
    if (tag == "null" || (is_plain && nulls.contains(scalar.text))) scalar.kind = Kind::Null;
    const bool merges = tag == "merge" || (is_plain && scalar.text == "<<");
    admit(scalar, open_.size());
    add(std::move(scalar), text_of(given.anchor), merges);
  }

  // Counts aliases as often as they are used, and long text as several values.
  void admit(const SettingsNode& value, size_t depth) {
    values_ += 1 + (value.text.size() + value.key.size()) / 256;
    if (depth > kMaxDepth) throw InputError("{}: settings may nest {} deep at most", value.origin, kMaxDepth);
    if (values_ > kMaxValues) throw InputError("{}: settings may hold {} values at most", value.origin, kMaxValues);
    for (const SettingsNode& child : value.children) admit(child, depth + 1);
  }

  void open(Kind kind, const yaml_event_t& event, const yaml_char_t* anchor, const yaml_char_t* tag, bool is_block) {
    checked_tag(tag, event.start_mark);
    SettingsNode container = node(kind, event.start_mark);
    admit(container, open_.size());
    anchors_.erase(text_of(anchor));
    // The event ends where the block's first entry starts, or just after its dash.
    open_.push_back({std::move(container), text_of(anchor), is_block ? event.end_mark.column + 1 : indent()});
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    if (done.merge_at) merge_into(done.node, done.node.children.begin() + static_cast<std::ptrdiff_t>(*done.merge_at));
    add(std::move(done.node), done.anchor);
  }

  // The map's own keys win over the merged ones, and an earlier merged map over a later. Values are taken whole.
  static void merge_into(SettingsNode& map, std::vector<SettingsNode>::iterator at) {
    const SettingsNode merged = std::move(*at);
    at = map.children.erase(at);
    std::set<std::string> taken;
    for (const SettingsNode& child : map.children) taken.insert(child.key);
    for (const SettingsNode& source : merged.kind == Kind::List ? merged.children : std::vector{merged}) {
      if (source.kind != Kind::Map) throw InputError("{}: << takes a map, or a list of maps", merged.origin);
      for (const SettingsNode& child : source.children) {
        if (taken.insert(child.key).second) at = std::next(map.children.insert(at, child));
      }
    }
  }

  void add(SettingsNode value, const std::string& anchor, bool merges = false) {
    if (!anchor.empty()) anchors_[anchor] = value;
    if (open_.empty()) return finish_document(std::move(value));
    Open& parent = open_.back();
    if (parent.node.kind == Kind::Map) {
      if (!parent.key) {
        check_key(parent.node, value);
        parent.key = std::move(value);
        parent.key_merges = merges;
        return;
      }
      if (parent.key_merges) parent.merge_at = parent.node.children.size();
      value.key = parent.key->text;
      value.origin = parent.key->origin;
      parent.key.reset();
    }
    parent.node.children.push_back(std::move(value));
  }

  static void check_key(const SettingsNode& map, const SettingsNode& key) {
    if (key.kind != Kind::Scalar) throw InputError("{}: expected a name before the colon", key.origin);
    for (const SettingsNode& earlier : map.children) {
      if (earlier.key != key.text) continue;
      throw InputError("{}: '{}' is repeated (first at {}); keep one of the two", key.origin, printable(key.text),
                       earlier.origin);
    }
  }

  void finish_document(SettingsNode document) {
    if (document.kind == Kind::Null) return;
    if (root_) throw InputError("{}: a second YAML document starts here; keep only one", document.origin);
    root_ = std::move(document);
  }

  std::vector<std::string_view> lines_;
  std::string name_;
  bool numbered_lines_;
  std::vector<Open> open_;
  std::map<std::string, SettingsNode> anchors_;
  std::optional<SettingsNode> root_;
  size_t values_ = 0;
};

// The usual causes of a syntax error that are hard to see in an editor.
std::string likely_cause(const std::string& yaml) {
  if (yaml.find("\n\t") != std::string::npos) return "; indent with spaces, not tabs";
  if (yaml.find("\u00a0") != std::string::npos) return "; the file holds no-break spaces, so retype them as plain ones";
  if (yaml.find(":\\") != std::string::npos) return "; put a path with backslashes in single quotes";
  return "";
}

[[noreturn]] void refuse_syntax(const yaml_parser_t& parser, const std::string& input, const std::string& hint,
                                const TreeBuilder& builder) {
  if (parser.error == YAML_MEMORY_ERROR) throw std::bad_alloc();
  if (parser.error == YAML_READER_ERROR) {
    builder.refuse(std::count(input.data(), &input[parser.problem_offset], '\n'), parser.problem);
  }
  const std::string_view context = parser.context == nullptr ? "" : parser.context;
  if (context == "while scanning a quoted scalar") builder.refuse(parser.context_mark.line, "the quote is not closed");
  // The scanner sees a missing colon only on a later line.
  const yaml_mark_t& mark = context == "while scanning a simple key" ? parser.context_mark : parser.problem_mark;
  builder.refuse(mark.line, fmt::format("{}{}{}{}", parser.problem, context.empty() ? "" : " ", context, hint));
}

}  // namespace

SettingsNode parse_yaml(const std::string& yaml, const std::string& name, bool numbered_lines) {
  // Older runs hold the bytes of a path as they are.
  const std::string text = TextDecoder{name, InvalidUtf8::Keep}.decode(yaml);
  const std::string input = with_carriers(text);
  yaml_parser_t parser;
  if (yaml_parser_initialize(&parser) == 0) throw std::bad_alloc();
  const std::unique_ptr<yaml_parser_t, void (*)(yaml_parser_t*)> parser_owner(&parser, yaml_parser_delete);
  yaml_parser_set_input_string(&parser, reinterpret_cast<const unsigned char*>(input.data()), input.size());
  TreeBuilder builder(text, name, numbered_lines);
  while (true) {
    yaml_event_t event;
    if (yaml_parser_parse(&parser, &event) == 0) refuse_syntax(parser, input, likely_cause(text), builder);
    const std::unique_ptr<yaml_event_t, void (*)(yaml_event_t*)> event_owner(&event, yaml_event_delete);
    if (event.type == YAML_STREAM_END_EVENT) return builder.take();
    builder.handle(event);
  }
}

bool replaces(const SettingsNode& value, const SettingsNode& inherited) {
  if (value.kind != Kind::Null || !value.text.empty() || inherited.kind == Kind::Null) return true;
  if (inherited.kind == Kind::Map) return false;
  throw InputError("{}: {} has no value; delete the line to keep that of {}, or write null to remove it", value.origin,
                   printable(value.key), inherited.origin);
}

std::string quote_yaml(const std::string& text) {
  std::string quoted = "\"";
  for (std::string_view rest = text; !rest.empty();) {
    const auto [code, bytes] = first_character(rest);
    if (code == '"' || code == '\\') quoted += '\\';
    if (code == kNotUtf8) {
      quoted += fmt::format("\\U0010FE{:02X}", static_cast<uint8_t>(rest[0]));  // Its carrier.
    } else if (code < 0x20 || code == 0x7f) {
      quoted += fmt::format("\\x{:02x}", static_cast<uint8_t>(code));
    } else {
      quoted += rest.substr(0, bytes);
    }
    rest.remove_prefix(bytes);
  }
  return quoted + '"';
}

std::string number_yaml(double value) {
  std::string text = fmt::format("{}", value);
  const size_t exponent = text.find('e');
  if (exponent != std::string::npos && text.find('.') == std::string::npos) text.insert(exponent, ".0");
  return text;
}

}  // namespace cinch
