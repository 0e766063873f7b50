// Inside the library a failure is an exception. runtime/entry.h turns it into a Status at the boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "fusewright/core.h"

namespace fusewright {

struct Error : std::runtime_error {
  Error(StatusCode code, const std::string& message) : std::runtime_error(message), code(code) {}
  StatusCode code;
};

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);  // its shape

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(StatusCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(StatusCode::kInvalidArgument, parts...);
}

}  // namespace fusewright
