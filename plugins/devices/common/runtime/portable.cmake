# What the runtime halves of GPU plugins share. It needs no library but C++'s own, so that a half can be copied beside a
# deployed library, and built for a board by the kit's project.
set(SOL_GPU_RUNTIME_SOURCES
    plugins/devices/common/code.cpp plugins/devices/common/runtime/driver_cache.cpp
    plugins/devices/common/runtime/runtime.cpp plugins/devices/common/survey.cpp plugins/devices/common/target.cpp
    sdk/descriptor.cpp sdk/environment.cpp sdk/error.cpp sdk/quantity.cpp sdk/text.cpp)
list(TRANSFORM SOL_GPU_RUNTIME_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
set(SOL_GPU_RUNTIME_DEFINITIONS SOL_PORTABLE FMT_HEADER_ONLY=1)
