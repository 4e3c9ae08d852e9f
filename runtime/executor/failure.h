#pragma once

#include <sol/plugin.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// Returns from the caller unless the call succeeds.
#define SOL_TRY(call)                      \
  do {                                     \
    const SolStatus status_ = (call);      \
    if (status_ != SOL_OK) return status_; \
  } while (0)

// Adds to the sink's message, and returns `status`. It allocates nothing.
__attribute__((format(printf, 3, 4))) static inline SolStatus sol_fail(const SolSink* sink, SolStatus status,
                                                                       const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  sink->write(sink->context, (SolBytes){text, strlen(text)});
  return status;
}

static inline SolStatus sol_out_of_memory(const SolSink* sink) {
  return sol_fail(sink, SOL_UNAVAILABLE, "out of memory");
}

static inline void sol_ignore(void* context, SolBytes bytes) { (void)context, (void)bytes; }
#define SOL_SILENCE (&(SolSink){sizeof(SolSink), NULL, sol_ignore})
