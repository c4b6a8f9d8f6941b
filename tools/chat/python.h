#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "io/file/files.h"

namespace cinch::tools::chat {

// A child process that runs a Python program, and answers each request with a line. For one thread at a time.
class Python {
 public:
  // The interpreter is $CINCH_PYTHON, or else the python3 on the PATH.
  explicit Python(std::string_view program);
  Python(const Python&) = delete;
  Python& operator=(const Python&) = delete;
  ~Python();

  const std::string& name() const { return name_; }
  // The program must read all of a request before it answers. Empty if it has ended.
  std::string ask(std::string_view request);

 private:
  std::string name_;
  io::Descriptor socket_;
  pid_t process_ = 0;
};

}  // namespace cinch::tools::chat
