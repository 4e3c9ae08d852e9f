# What the runtime halves of GPU plugins share. It needs no library but C++'s own, so that a half can be copied beside a
# deployed library, and built for a board by the runtime's project.
set(SOL_GPU_RUNTIME_SOURCES
    plugins/devices/gpu/format/code.cpp plugins/devices/gpu/runtime/driver_cache.cpp
    plugins/devices/gpu/runtime/runtime.cpp plugins/devices/gpu/format/survey.cpp plugins/devices/gpu/format/target.cpp
    support/os/descriptor.cpp support/os/environment.cpp sdk/error.cpp support/text/quantity.cpp support/text/text.cpp)
list(TRANSFORM SOL_GPU_RUNTIME_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
set(SOL_GPU_RUNTIME_DEFINITIONS SOL_PORTABLE FMT_HEADER_ONLY=1)
