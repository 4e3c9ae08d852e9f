// Conversions at the C API's boundary: exceptions to statuses, and DLPack tensors to and from arrays.
#pragma once

#include <sol/sol.h>

#include "client/program/array.h"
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
program::Array zerosLike(const DLTensor& tensor);
// Borrows the tensor's memory if it is aligned and in row-major order, and copies it otherwise.
program::Array arrayOf(const DLTensor& tensor);
DLManagedTensor* exported(program::Array array);

}  // namespace sol::api
