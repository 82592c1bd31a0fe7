#include <array>

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <repliq/serving.hpp>

#include "core/text.hpp"

namespace repliq {
namespace {

/// One figure of a status, for both formats.
template <class Status>
struct Figure {
  const char* key;
  /// Its name for Prometheus, after "repliq_". That of a counter ends in "_total".
  std::string_view metric;
  std::string_view help;
  std::string (*value)(const Status&);
};

template <auto member>
constexpr auto read_member = [](const auto& status) { return fmt::format("{}", status.*member); };

using Server = ServerStatus;
constexpr std::array<Figure<Server>, 6> server_figures{{
    {"version", "version", "The newest version.", read_member<&Server::version>},
    {"arrays", "arrays", "The arrays of that version.", read_member<&Server::arrays>},
    {"bytes", "size_bytes", "The size of those arrays.", read_member<&Server::bytes>},
    {"pinned_bytes", "pinned_bytes", "Memory that only followers' pins hold.",
     read_member<&Server::pinned_bytes>},
    {"bytes_sent", "sent_bytes_total", "Payload sent to followers.",
     read_member<&Server::bytes_sent>},
    {"evictions", "evictions_total", "Followers that lost their lease or a pin.",
     read_member<&Server::evictions>},
}};

using Each = FollowerStatus;
constexpr std::array<Figure<Each>, 8> follower_figures{{
    {"version", "follower_version", "The newest version that it has heard of.",
     read_member<&Each::version>},
    {"lag", "follower_lag_versions", "How far the version that it has fetched from is behind.",
     read_member<&Each::lag>},
    {"fetched_version", "follower_fetched_version", "The newest version that it has fetched from.",
     read_member<&Each::fetched_version>},
    {"pins", "follower_pins", "The versions that it pins.", read_member<&Each::pins>},
    {"bytes_from_server", "follower_from_server_bytes_total", "Payload that the server sent it.",
     read_member<&Each::bytes_from_server>},
    {"bytes_received", "follower_received_bytes_total", "Payload that anyone sent it.",
     read_member<&Each::bytes_received>},
    {"bytes_relayed", "follower_relayed_bytes_total", "Payload that it sent to others.",
     read_member<&Each::bytes_relayed>},
    {"seconds_silent", "follower_silent_seconds", "The time since its last sign of life.",
     read_member<&Each::seconds_silent>},
}};

std::string label_value(std::string_view text) {
  std::string value = "\"";
  for (const char letter : detail::as_utf8(text)) {
    if (letter == '\\' || letter == '"' || letter == '\n') value += '\\';
    value += letter == '\n' ? 'n' : letter;
  }
  return value + '"';
}

std::string metric_heading(std::string_view metric, std::string_view help) {
  return fmt::format("# HELP repliq_{0} {1}\n# TYPE repliq_{0} {2}\n", metric, help,
                     metric.ends_with("_total") ? "counter" : "gauge");
}

}  // namespace

std::string to_json(const ServerStatus& status) {
  rapidjson::StringBuffer buffer;
  rapidjson::Writer json(buffer);
  const auto add_text = [&](const char* key, std::string_view text) {
    const std::string valid = detail::as_utf8(text);
    json.Key(key);
    json.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  };
  const auto add_figures = [&](const auto& figures, const auto& source) {
    for (const auto& figure : figures) {
      const std::string number = figure.value(source);
      json.Key(figure.key);
      json.RawValue(number.data(), number.size(), rapidjson::kNumberType);
    }
  };
  json.StartObject();
  add_text("store", status.store);
  add_text("address", status.address);
  add_text("fault", status.fault);
  add_figures(server_figures, status);
  json.Key("followers");
  json.StartArray();
  for (const FollowerStatus& follower : status.followers) {
    json.StartObject();
    json.Key("id");
    json.Uint64(follower.id);
    add_text("name", follower.name);
    add_figures(follower_figures, follower);
    json.EndObject();
  }
  json.EndArray();
  json.EndObject();
  return {buffer.GetString(), buffer.GetSize()};
}

std::string to_prometheus(const ServerStatus& status) {
  const std::string store = "store=" + label_value(status.store);
  std::string text;
  for (const auto& figure : server_figures) {
    text += metric_heading(figure.metric, figure.help);
    text += fmt::format("repliq_{}{{{}}} {}\n", figure.metric, store, figure.value(status));
  }
  text += metric_heading("fault", "1 if the server gets no new versions.");
  text += fmt::format("repliq_fault{{{}}} {}\n", store, status.fault.empty() ? 0 : 1);
  text += metric_heading("followers", "The followers that are connected.");
  text += fmt::format("repliq_followers{{{}}} {}\n", store, status.followers.size());
  for (const auto& figure : follower_figures) {
    text += metric_heading(figure.metric, figure.help);
    for (const FollowerStatus& follower : status.followers) {
      text += fmt::format("repliq_{}{{{},follower={},id=\"{}\"}} {}\n", figure.metric, store,
                          label_value(follower.name), follower.id, figure.value(follower));
    }
  }
  return text;
}

}  // namespace repliq
