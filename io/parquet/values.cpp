#include "io/parquet/values.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <simdjson.h>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/file/json.h"

namespace cinch::io {
namespace {

template <typename Tree>
struct Converter {
  InvalidUtf8 invalid;

  Tree text(std::string_view bytes) const {
    if (simdjson::validate_utf8(bytes)) return Tree(std::string(bytes));
    if (invalid == InvalidUtf8::Replace) return Tree(replace_invalid(bytes));
    throw InputError("'{}' is not all UTF-8 text; --replace-invalid reads stray bytes as U+FFFD",
                     printable(replace_invalid(bytes)));
  }

  template <typename Strings>
  Tree string(const arrow::Array& array, int64_t index) const {
    return text(static_cast<const Strings&>(array).GetView(index));
  }

  template <typename Lists>
  Tree list(const arrow::Array& array, int64_t index) const {
    const auto& lists = static_cast<const Lists&>(array);
    Tree items = Tree::array();
    for (int64_t at = 0; at < lists.value_length(index); ++at) {
      items.push_back(value(*lists.values(), lists.value_offset(index) + at));
    }
    return items;
  }

  Tree object(const arrow::StructArray& structs, int64_t index) const {
    Tree members = Tree::object();
    for (int field = 0; field < structs.num_fields(); ++field) {
      // A column's structs have the members of all its rows, so JSON text would gain nulls that nobody wrote.
      if (std::is_same_v<Tree, Json> && structs.field(field)->IsNull(index)) continue;
      members[replace_invalid(structs.type()->field(field)->name())] = value(*structs.field(field), index);
    }
    return members;
  }

  Tree object(const arrow::MapArray& maps, int64_t index) const {
    Tree members = Tree::object();
    for (int64_t at = maps.value_offset(index); at < maps.value_offset(index + 1); ++at) {
      const Tree key = value(*maps.keys(), at);
      members[key.is_string() ? key.template get<std::string>() : key.dump()] = value(*maps.items(), at);
    }
    return members;
  }

  Tree extension(const arrow::ExtensionArray& array, int64_t index) const {
    Tree stored = value(*array.storage(), index);
    if (array.extension_type()->extension_name() != "arrow.json" || !stored.is_string()) return stored;
    const auto& json = stored.template get_ref<const std::string&>();
    if (!Tree::accept(json)) throw InputError("'{}' is in a column of JSON, but is not JSON", printable(json));
    return parse_json<Tree>(json);
  }

  Tree scalar(const arrow::Array& array, int64_t index) const {
    const auto found = array.GetScalar(index);
    if (!found.ok()) throw InputError("Arrow cannot read a value: {}", printable(found.status().message()));
    const std::string word = (*found)->ToString();
    const bool is_json = arrow::is_numeric(array.type_id()) || array.type_id() == arrow::Type::BOOL;
    return is_json && Tree::accept(word) ? Tree::parse(word) : text(word);
  }

  Tree value(const arrow::Array& array, int64_t index) const {
    if (array.IsNull(index)) return nullptr;
    switch (array.type_id()) {
      case arrow::Type::STRING:
      case arrow::Type::BINARY:
        return string<arrow::BinaryArray>(array, index);
      case arrow::Type::LARGE_STRING:
      case arrow::Type::LARGE_BINARY:
        return string<arrow::LargeBinaryArray>(array, index);
      case arrow::Type::STRING_VIEW:
      case arrow::Type::BINARY_VIEW:
        return string<arrow::BinaryViewArray>(array, index);
      case arrow::Type::FLOAT:
        return static_cast<const arrow::FloatArray&>(array).Value(index);
      case arrow::Type::DOUBLE:
        return static_cast<const arrow::DoubleArray&>(array).Value(index);
      case arrow::Type::LIST:
        return list<arrow::ListArray>(array, index);
      case arrow::Type::LARGE_LIST:
        return list<arrow::LargeListArray>(array, index);
      case arrow::Type::FIXED_SIZE_LIST:
        return list<arrow::FixedSizeListArray>(array, index);
      case arrow::Type::STRUCT:
        return object(static_cast<const arrow::StructArray&>(array), index);
      case arrow::Type::MAP:
        return object(static_cast<const arrow::MapArray&>(array), index);
      case arrow::Type::EXTENSION:
        return extension(static_cast<const arrow::ExtensionArray&>(array), index);
      case arrow::Type::DICTIONARY: {
        const auto& codes = static_cast<const arrow::DictionaryArray&>(array);
        return value(*codes.dictionary(), codes.GetValueIndex(index));
      }
      default:
        return scalar(array, index);
    }
  }
};

}  // namespace

nlohmann::json json_at(const arrow::Array& array, int64_t index, InvalidUtf8 invalid) {
  return Converter<nlohmann::json>{invalid}.value(array, index);
}

std::string json_text_at(const arrow::Array& array, int64_t index, InvalidUtf8 invalid) {
  return Converter<Json>{invalid}.value(array, index).dump();
}

}  // namespace cinch::io
