sol_library(sol_cache key.cpp store.cpp)
target_include_directories(sol_cache SYSTEM PRIVATE ${rocksdb_INCLUDE_DIRS})
target_link_directories(sol_cache PUBLIC ${rocksdb_LIBRARY_DIRS})
# Not its pkg-config target, whose flags would change the C++ standard.
target_link_libraries(sol_cache PUBLIC sol_sdk PRIVATE rocksdb nlohmann_json::nlohmann_json)
