#pragma once

#include <map>
#include <string>

#include "device/backend.h"
#include "model/unit.h"

// Device memory for running units outside a plan.
namespace cinch::tools::depth {

struct Held {
  device::Memory memory;
  device::Tensor tensor;
};

Held hold(device::Backend& backend, int64_t rows, int64_t cols, int64_t stride, device::DType dtype,
          const char* purpose);

// The units' constant tables, each uploaded when it is first asked for.
class Tables {
 public:
  device::Tensor get(device::Backend& backend, const model::Table& declared);

 private:
  std::map<std::string, Held> held_;
};

}  // namespace cinch::tools::depth
