#include "plugins/frameworks/common/json.h"

namespace sol::frontend {
namespace {

constexpr int kMaxDepth = 1000;

void requireShallow(std::string_view json) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < json.size(); ++i) {
    if (json[i] == '"') {
      quoted = !quoted;
    } else if (quoted) {
      i += json[i] == '\\' ? 1 : 0;
    } else if (json[i] == ']' || json[i] == '}') {
      --depth;
    } else if ((json[i] == '[' || json[i] == '{') && ++depth > kMaxDepth) {
      fail(SOL_INVALID, "the trace is nested past the limit of {}", kMaxDepth);
    }
  }
}

}  // namespace

Json parseJson(std::string_view text) {
  requireShallow(text);
  return Json::parse(text);
}

}  // namespace sol::frontend
