// Built into the daemon, because a client that starts one passes it no environment.
// NOLINTBEGIN(bugprone-reserved-identifier)

// RocksDB, libuv and the C++ library are not instrumented, so their atomics cannot be seen.
extern "C" const char* __tsan_default_options() { return "ignore_noninstrumented_modules=1 log_path=" REPORTS "/race"; }

// NOLINTEND(bugprone-reserved-identifier)
