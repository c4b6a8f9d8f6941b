#include "core/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace cinch {
namespace {

using Kind = SettingsNode::Kind;

constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxValues = 20000;

// Builds the tree from the parser's events: yaml-cpp's own tree accepts repeated keys and cyclic aliases.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::string name, bool numbered_lines) : name_(std::move(name)), numbered_lines_(numbered_lines) {}

  SettingsNode take() { return root_ ? std::move(*root_) : node(Kind::Null, YAML::Mark()); }
  std::string origin(const YAML::Mark& mark) const {
    return numbered_lines_ ? fmt::format("{}:{}", name_, mark.line + 1) : name_;
  }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { add(node(Kind::Null, mark), anchor); }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) throw InputError("{}: an alias refers to the value that holds it", origin(mark));
    admit(found->second, open_.size());
    add(found->second, YAML::NullAnchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    SettingsNode scalar = node(Kind::Scalar, mark);
    scalar.text = value;
    admit(scalar, open_.size());
    add(std::move(scalar), anchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(node(Kind::List, mark), anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(node(Kind::Map, mark), anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    SettingsNode node;
    YAML::anchor_t anchor;
    std::optional<SettingsNode> key;  // Of a map, while its value is awaited.
  };

  SettingsNode node(Kind kind, const YAML::Mark& mark) const { return {.kind = kind, .origin = origin(mark)}; }

  // Counts aliases as often as they are used, and long text as several values.
  void admit(const SettingsNode& value, size_t depth) {
    values_ += 1 + (value.text.size() + value.key.size()) / 256;
    if (depth > kMaxDepth) throw InputError("{}: settings may nest {} deep at most", value.origin, kMaxDepth);
    if (values_ > kMaxValues) throw InputError("{}: settings may hold {} values at most", value.origin, kMaxValues);
    for (const SettingsNode& child : value.children) admit(child, depth + 1);
  }

  void open(SettingsNode container, YAML::anchor_t anchor) {
    admit(container, open_.size());
    open_.push_back({std::move(container), anchor, std::nullopt});
  }

  void close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    add(std::move(done.node), done.anchor);
  }

  void add(SettingsNode value, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = value;
    if (open_.empty()) return finish_document(std::move(value));
    Open& parent = open_.back();
    if (parent.node.kind == Kind::Map) {
      if (!parent.key) {
        check_key(parent.node, value);
        parent.key = std::move(value);
        return;
      }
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

  std::string name_;
  bool numbered_lines_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, SettingsNode> anchors_;
  std::optional<SettingsNode> root_;
  size_t values_ = 0;
};

std::string quoted_line(const std::string& yaml, int number) {
  std::istringstream lines(yaml);
  std::string line;
  for (int i = 0; i <= number; ++i) {
    if (!std::getline(lines, line)) return "";
  }
  std::erase_if(line, [](char letter) { return letter == '\r' || letter == '\0'; });
  return fmt::format(" in '{}'", printable(line));
}

// The usual causes of a syntax error that are hard to see in an editor.
std::string likely_cause(const std::string& yaml) {
  if (yaml.find("\n\t") != std::string::npos) return "; indent with spaces, not tabs";
  if (yaml.find("\u00a0") != std::string::npos) return "; the file holds no-break spaces, so retype them as plain ones";
  if (yaml.find(":\\") != std::string::npos) return "; put a path with backslashes in single quotes";
  return "";
}

}  // namespace

SettingsNode parse_yaml(const std::string& yaml, const std::string& name, bool numbered_lines) {
  // The parser reports empty documents without end at a stray comma, so their number is bounded.
  constexpr int kMaxDocuments = 8;
  std::istringstream stream(yaml);
  TreeBuilder builder(name, numbered_lines);
  try {
    YAML::Parser parser(stream);
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents == kMaxDocuments) throw InputError("{}: not valid YAML; look for a stray comma", name);
    }
  } catch (const YAML::Exception& error) {
    throw InputError("{}: not valid YAML: {}{}{}", builder.origin(error.mark), printable(error.msg),
                     numbered_lines ? quoted_line(yaml, error.mark.line) : "", likely_cause(yaml));
  }
  return builder.take();
}

std::string quote_yaml(const std::string& text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += code < 0x20 || code == 0x7f ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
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
