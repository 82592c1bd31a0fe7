#include "core/launch.hpp"

#include <fstream>

#include "core/settings.hpp"
#include "core/variables.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t longest_token = 4096;

/// Without the line end, spaces and byte order mark that editors and secret stores put around it.
std::string trimmed_token(std::string_view text) {
  if (text.size() > longest_token) reject("the token is longer than {} bytes", longest_token);
  if (text.find('\0') != std::string_view::npos)
    reject("the token has NUL bytes, as UTF-16 text does; save it as UTF-8");
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  constexpr std::string_view spaces = " \t\r\n";
  if (text.starts_with(mark)) text.remove_prefix(mark.size());
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) reject("the token is empty");
  return std::string(text.substr(first, text.find_last_not_of(spaces) + 1 - first));
}

std::string read_token_file(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(longest_token + 1, '\0');
  if (!file || file.read(text.data(), std::ssize(text)).bad())
    reject("cannot read {}: {}", quote(path), system_error_text());
  text.resize(file.gcount());
  return text;
}

/// A setting that is wrong is for the ranks to report together, once they have met.
Settings settings_or_defaults(const Options& options) try {
  return resolve(options);
} catch (const Error&) {
  return {};
}

void choose_rank(Launch& launch, const Options& options) {
  launch.rank = launch.ranks = -1;
  choose(launch.rank, options.rank, "RANK", parse_count);
  choose(launch.ranks, options.world_size, "WORLD_SIZE", parse_count);
  if (launch.rank < 0 || launch.ranks < 0)
    reject("with a rendezvous address, each process needs {}",
           launch.rank < 0 ? "its RANK, from 0" : "the WORLD_SIZE");
  if (launch.ranks < 1 || launch.ranks > most_ranks)
    reject("WORLD_SIZE is {}, and must be from 1 to {}", launch.ranks, most_ranks);
  if (launch.rank >= launch.ranks)
    reject("RANK is {}, and must be below WORLD_SIZE, which is {}", launch.rank, launch.ranks);
}

std::string find_token(const std::optional<std::string>& option) {
  std::string token;
  choose(token, option, "REPLIQ_TOKEN", as_text, trimmed_token);
  if (token.empty())
    choose(token, std::optional<std::string>(), "REPLIQ_TOKEN_FILE", read_token_file,
           trimmed_token);
  return token;
}

}  // namespace

std::string require_token(const std::optional<std::string>& option, std::string_view need) {
  std::string token = find_token(option);
  if (token.empty()) {
    reject(
        "{}: set REPLIQ_TOKEN or REPLIQ_TOKEN_FILE to one secret, such as the output of "
        "`openssl rand -hex 32`",
        need);
  }
  return token;
}

Launch resolve_launch(const Options& options) {
  const std::optional<std::string> no_option;
  Launch launch;
  choose(launch.survives, options.survive, "REPLIQ_SURVIVE", parse_switch);
  if (!options.all_gather && !options.rendezvous)
    choose(launch.alone, options.alone, "REPLIQ_ALONE", parse_switch);
  if (launch.alone) return launch;
  if (!options.all_gather)
    choose(launch.rendezvous, options.rendezvous, "REPLIQ_RENDEZVOUS", as_text);
  launch.uses_tcp = options.all_gather || options.rendezvous || !launch.rendezvous.empty();
  if (!launch.uses_tcp) return launch;

  if (options.all_gather) {
    launch.token = find_token(options.token);
  } else {
    choose_rank(launch, options);
    launch.token =
        require_token(options.token, "with a rendezvous address, every rank needs the job's token");
  }
  choose(launch.interface, options.interface, "REPLIQ_INTERFACE", as_text);
  choose(launch.master_address, no_option, "MASTER_ADDR", as_text);

  const Settings settings = settings_or_defaults(options);
  launch.start_timeout = launch.timeout = settings.timeout;
  choose(launch.is_replacement, options.replacement, "REPLIQ_REPLACEMENT", parse_switch);
  choose(launch.heartbeat_timeout, options.heartbeat_timeout, "REPLIQ_HEARTBEAT_TIMEOUT",
         parse_duration, checked_timeout);
  choose(launch.start_timeout, options.start_timeout, "REPLIQ_START_TIMEOUT", parse_duration,
         checked_timeout);
  launch.stall_warning = std::max(settings.stall_warning,
                                  std::min(Settings{}.stall_warning, launch.start_timeout / 2));
  launch.log_level = settings.log_level;
  return launch;
}

}  // namespace repliq::detail
