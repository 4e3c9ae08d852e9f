sol_schemas(sol_task_schema worker/task.capnp)
target_link_libraries(sol_task_schema PUBLIC sol_schemas)

sol_library(sol_daemon connection.cpp event_loop.cpp explanations.cpp flights.cpp kernels.cpp pipeline.cpp plugins.cpp reports.cpp
            server.cpp tuner.cpp workers.cpp)
target_link_libraries(sol_daemon PUBLIC sol_cache sol_host sol_ir sol_task_schema PkgConfig::uv spdlog::spdlog
                      PRIVATE nlohmann_json::nlohmann_json)

sol_program(sold main.cpp)
target_link_libraries(sold PRIVATE sol_daemon CLI11::CLI11)

# It does not link the cache.
sol_program(sol-worker worker/main.cpp worker/measure.cpp worker/tasks.cpp)
target_link_libraries(sol-worker PRIVATE sol_host sol_ir sol_task_schema Threads::Threads)
