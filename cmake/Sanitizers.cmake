# Builds for tests/sanitizers/run.sh, which are made with Clang.
set(SOL_SANITIZER "" CACHE STRING "fuzz (libFuzzer, ASan and UBSan), thread, or nothing")
if(NOT SOL_SANITIZER)
  return()
endif()

set(flags_fuzz -fsanitize=address,undefined -fno-sanitize-recover=all)
set(flags_thread -fsanitize=thread)
add_compile_options(${flags_${SOL_SANITIZER}} -O1 -gline-tables-only -fno-omit-frame-pointer -w
                    $<$<STREQUAL:${SOL_SANITIZER},fuzz>:-fsanitize=fuzzer-no-link>)
# With the clone's path in the line tables, the compiler cache would serve no other clone.
add_compile_options(-fdebug-prefix-map=${PROJECT_SOURCE_DIR}=.)
add_link_options(${flags_${SOL_SANITIZER}})
add_compile_definitions(_GLIBCXX_ASSERTIONS)

# Two operators in Cap'n Proto 0.9 are ambiguous in C++20. GCC lets them pass and Clang does not, so it reads a copy.
set(copy ${PROJECT_BINARY_DIR}/include)
if(NOT EXISTS ${copy})
  file(COPY ${capnp_INCLUDEDIR}/capnp DESTINATION ${copy})
  file(READ ${copy}/capnp/blob.h text)
  string(REGEX REPLACE "inline bool operator[!=]=\\(const char\\* a, const Text::Builder& b\\)[^\n]*" "" text "${text}")
  file(WRITE ${copy}/capnp/blob.h "${text}")
endif()
include_directories(BEFORE SYSTEM ${copy})
