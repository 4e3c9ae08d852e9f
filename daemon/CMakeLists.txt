sol_schemas(sol_task_schema worker/task.capnp)
target_link_libraries(sol_task_schema PUBLIC sol_schemas)

# It does not link the IR: only workers look inside a graph.
sol_glob(sources *.cpp)
list(FILTER sources EXCLUDE REGEX "/(worker/[^/]*|main.cpp)$")
sol_library(sol_daemon ${sources})
target_link_libraries(sol_daemon PUBLIC sol_cache sol_host sol_task_schema PkgConfig::uv spdlog::spdlog
                      nlohmann_json::nlohmann_json PRIVATE tomlplusplus::tomlplusplus)

sol_program(sold server/main.cpp)
target_link_libraries(sold PRIVATE sol_daemon CLI11::CLI11)

sol_library(sol_outline worker/outline.cpp)
target_link_libraries(sol_outline PUBLIC sol_host sol_ir)

sol_library(sol_confinement worker/confinement.cpp)
target_link_libraries(sol_confinement PUBLIC sol_host sol_task_schema PkgConfig::seccomp)

# It does not link the cache.
sol_program(sol-worker worker/main.cpp worker/tasks.cpp)
target_link_libraries(sol-worker PRIVATE sol_confinement sol_outline sol_timing Threads::Threads)
