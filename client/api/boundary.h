// What crosses the C API: failures, and DLPack's tensors.
#pragma once

#include <sol/sol.h>

#include "client/flow/array.h"
#include "sdk/export.h"

namespace sol::api {

// Where a failure's message goes.
const SolSink* lastError();

template <class Body>
SolStatus attempt(Body&& body) {
  return guarded(lastError(), std::forward<Body>(body));
}

// Fails if it is null.
template <class T>
T* given(T* pointer, const char* what) {
  if (pointer == nullptr) fail(SOL_INVALID, "{} is null", what);
  return pointer;
}

DType dtypeOf(DLDataType dtype);
// Zeros of its dtype and shape.
flow::Array zerosLike(const DLTensor& tensor);
// It borrows the memory if that is in row-major order.
flow::Array arrayOf(const DLTensor& tensor);
DLManagedTensor* exported(flow::Array array);

}  // namespace sol::api
