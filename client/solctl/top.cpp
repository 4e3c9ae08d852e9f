#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <sstream>

#include "client/reports/table.h"
#include "client/solctl/commands.h"
#include "support/text/quantity.h"
#include "support/text/text.h"

namespace sol::solctl {
namespace {

std::string screenOf(const Json& activity) {
  const Json& status = activity.at("status");
  const auto number = [&](const char* key) { return status.value(key, uint64_t{0}); };
  const auto time = [&](const char* key) { return secondsText(status.value(key, 0.0)); };
  const uint64_t answered = number("hits") + number("compiles");
  const std::string rate = answered == 0 ? "-" : fmt::format("{}%", 100 * number("hits") / answered);
  return fmt::format(
      "SOL {}, up {}, {} connections\n"
      "hit rate {}: {} hits, {} compiles; {} failed, {} cancelled, {} refused\n"
      "compile time saved {}, spent {}\n"
      "store {} of {}, {} entries\n\n{}",
      printable(status.value("version", "")), time("uptime_seconds"), number("connections"), rate, number("hits"),
      number("compiles"), number("failures"), number("cancelled"), number("refused"), time("saved_seconds"),
      time("compile_seconds"), bytesText(number("store_bytes")), bytesText(number("store_limit_bytes")),
      number("store_entries"),
      activity.at("jobs").empty() ? "no jobs\n" : client::renderReport(activity.at("jobs").dump()));
}

// Over the last screen, and within the window, so that nothing scrolls.
void redraw(const std::string& screen) {
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0 || window.ws_row < 2 || window.ws_col < 10) window = {24, 80};
  std::string drawn = "\x1b[H";
  std::istringstream lines(screen);
  std::string line;
  for (int row = 1; row < window.ws_row && std::getline(lines, line); ++row)
    drawn += clipped(line, window.ws_col - 1) + "\x1b[K\n";
  fmt::print("{}\x1b[J", drawn);
  std::fflush(stdout);
}

}  // namespace

void top(const client::QueryOptions& query, bool once) {
  const auto screen = [&] { return screenOf(Json::parse(client::report(client::Topic::Activity, query))); };
  if (once || isatty(STDOUT_FILENO) == 0) return fmt::print("{}", screen());
  for (;; sleep(1)) redraw(screen());
}

}  // namespace sol::solctl
