# For ./dev demo, which builds once and from nothing. Half of a file's compile is its headers, so those are precompiled,
# and code that no model's call runs through is not optimised. The generated kernels are the same.
# Other builds do without, because the compiler cache and clang-tidy cannot use GCC's precompiled headers.
set(standard <algorithm> <filesystem> <functional> <map> <numeric> <optional> <ranges> <set> <fmt/format.h>)
set(json <nlohmann/json.hpp>)
set(protocol ${PROJECT_BINARY_DIR}/generated/sdk/schemas/protocol.capnp.h ${PROJECT_SOURCE_DIR}/sdk/wire.h)

foreach(target sol_ir sol_cpu_loops sol_frontend sol_pytorch_operators)
  target_precompile_headers(${target} PRIVATE ${standard} ${PROJECT_SOURCE_DIR}/ir/core/value.h)
endforeach()
target_precompile_headers(sol_cache PRIVATE ${standard} ${json} <thread>)
target_precompile_headers(sol_daemon PRIVATE ${standard} ${json} ${protocol} <spdlog/spdlog.h>)
target_precompile_headers(sol PRIVATE ${standard} ${json} ${protocol})

foreach(target sol sol_cache sol_daemon sol-worker sold)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
set_source_files_properties(client/execution/executable.cpp TARGET_DIRECTORY sol PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
