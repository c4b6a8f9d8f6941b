#pragma once

#include <list>
#include <map>
#include <span>
#include <string>

#include "io/checkpoint/safetensors.h"
#include "model/settings.h"
#include "tools/convert/families.h"

namespace cinch::tools::convert {

// The tensors of a Hugging Face folder, in one safetensors file or in shards with an index, under our names.
class HubWeights {
 public:
  // Refuses a folder that does not hold exactly the model's tensors, apart from those that follow from them.
  HubWeights(const io::fs::path& folder, const Family& family, const model::ModelSettings& model);

  bool all_bf16() const { return all_bf16_; }
  void read(const TensorShape& tensor, const Box& box, std::span<float> values) const;

 private:
  struct StoredTensor {
    const io::SafetensorsReader* file = nullptr;
    std::string name;
  };

  void open(const io::fs::path& file, const Family& family);
  void check_tied_head(const TensorShape& embedding) const;

  io::fs::path folder_;
  std::list<io::SafetensorsReader> files_;
  std::map<std::string, StoredTensor> sources_;
  bool all_bf16_ = true;
};

}  // namespace cinch::tools::convert
