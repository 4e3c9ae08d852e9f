// A parser that does what its input says.
#include <fcntl.h>
#include <sol/plugin.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

// What a parser that had been taken over would try, given a file in the store. Returns the names of those that work.
std::string tryEverything(const std::string& file) {
  std::string worked = "worked:";
  const auto note = [&](const char* name, bool works) { worked += works ? std::string(" ") + name : ""; };
  note("read", open(file.c_str(), O_RDONLY) >= 0);
  note("write", open(file.c_str(), O_WRONLY) >= 0);
  note("create", open((file + ".new").c_str(), O_RDONLY | O_CREAT, 0600) >= 0);
  note("chmod", chmod(file.c_str(), 0600) == 0);
  note("socket", socket(AF_UNIX, SOCK_STREAM, 0) >= 0);
  note("signal", kill(getppid(), 0) == 0);
  note("own", fcntl(STDIN_FILENO, F_SETOWN, getpid()) == 0);
  rlimit files{};
  note("limits", getrlimit(RLIMIT_NOFILE, &files) == 0 && setrlimit(RLIMIT_NOFILE, &files) == 0);
  const pid_t child = fork();
  if (child == 0) _exit(0);
  note("fork", child > 0);
  return worked;
}

SolStatus parse(SolBytes request, const SolSink* answer) {
  const std::string order(request.data, request.size);
  if (order == "crash") std::abort();
  if (order.starts_with("hang")) pause();
  for (std::vector<std::string> hoard; order == "hoard";) hoard.emplace_back(1U << 24U, 'x');
  const std::string complaint = order.starts_with("try ") ? tryEverything(order.substr(4))
                                : order == "pid"          ? std::to_string(getpid())
                                                          : "";
  const std::string& text = complaint.empty() ? order : complaint;  // The order is no graph at all.
  answer->write(answer->context, {text.data(), text.size()});
  return complaint.empty() ? SOL_OK : SOL_INVALID;
}

}  // namespace

const SolFrameworkPlugin* sol_framework_plugin() {
  static const SolFrameworkPlugin table{{sizeof(SolFrameworkPlugin), SOL_ABI_VERSION, "faulty", "1"}, parse};
  return &table;
}
