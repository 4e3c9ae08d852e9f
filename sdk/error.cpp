#include "sdk/error.h"

#ifndef SOL_PORTABLE
#include <kj/exception.h>
#endif

namespace sol {

Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
#ifndef SOL_PORTABLE
  } catch (const kj::Exception& error) {
    return {SOL_INVALID, fmt::format("malformed message: {}", error.getDescription().cStr())};
#endif
  } catch (const std::bad_alloc&) {
    return {SOL_UNAVAILABLE, "out of memory"};
  } catch (const std::exception& error) {
    return {SOL_INTERNAL, error.what()};
  } catch (...) {
    return {SOL_INTERNAL, "unknown exception"};
  }
}

}  // namespace sol
