sol_schemas(sol_record_schema records.capnp)

sol_library(sol_cache database.cpp entry.cpp folders.cpp format1.cpp key.cpp ledger.cpp parcel.cpp siblings.cpp
            store.cpp transfer.cpp remote/address.cpp remote/lease.cpp remote/link.cpp remote/stream.cpp remote/tier.cpp)
target_include_directories(sol_cache SYSTEM PRIVATE ${rocksdb_INCLUDE_DIRS})
target_link_directories(sol_cache PUBLIC ${rocksdb_LIBRARY_DIRS})
# Not its pkg-config target, whose flags would change the C++ standard.
target_link_libraries(sol_cache PUBLIC sol_host sol_record_schema Threads::Threads
                      PRIVATE rocksdb nlohmann_json::nlohmann_json PkgConfig::hiredis PkgConfig::ssl)
