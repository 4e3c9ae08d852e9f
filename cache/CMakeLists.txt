sol_schemas(sol_record_schema store/records.capnp)

sol_glob(sources *.cpp)
sol_library(sol_cache ${sources})
target_include_directories(sol_cache SYSTEM PRIVATE ${rocksdb_INCLUDE_DIRS} ${ASIO_INCLUDE})
target_link_directories(sol_cache PUBLIC ${rocksdb_LIBRARY_DIRS})
# Not its pkg-config target, whose flags would change the C++ standard.
target_link_libraries(sol_cache PUBLIC sol_host sol_record_schema Threads::Threads
                      PRIVATE rocksdb nlohmann_json::nlohmann_json PkgConfig::hiredis PkgConfig::ssl PkgConfig::uriparser)
