#include <csignal>
#include <cstdio>

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "cli/job.hpp"

namespace {

using namespace repliq::cli;

constexpr const char* server_help = "The server's HOST:PORT; the token is REPLIQ_TOKEN's";

CLI::App* add_serve(CLI::App& app, ServeArguments& arguments, const std::string& checkpoint_help) {
  CLI::App* command = app.add_subcommand(
      "serve", "Serve a checkpoint to followers that have the token in REPLIQ_TOKEN");
  command->add_option("checkpoint", arguments.checkpoint, checkpoint_help)->required();
  command
      ->add_option("--listen", arguments.listen,
                   "Where to listen; with port 0, the system picks one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  CLI::Option* watch = command->add_flag(
      "--watch", arguments.watch, "Publish each whole new checkpoint at that path as a version");
  command
      ->add_option("--settle", arguments.settle_seconds,
                   "For how long a new checkpoint must be left alone first")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 86400.0))
      ->needs(watch)
      ->capture_default_str();
  command->add_option("--name", arguments.name, "The name of the store")->capture_default_str();
  command
      ->add_option("--lease", arguments.lease_seconds,
                   "Evict a follower that is silent for this long")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.1, 86400.0))
      ->capture_default_str();
  command
      ->add_option("--pin-limit", arguments.pin_limit,
                   "The most that followers may pin of old versions, such as 20GB")
      ->type_name("SIZE");
  return command;
}

CLI::App* add_fetch(CLI::App& app, FetchArguments& arguments) {
  CLI::App* command = app.add_subcommand("fetch", "Save the newest version of a served store");
  command->add_option("address", arguments.address, server_help)->required();
  command->add_option("--save", arguments.save, "Write PATH, which always holds a whole checkpoint")
      ->type_name("PATH")
      ->required();
  command
      ->add_option("--shard-bytes", arguments.shard_bytes,
                   "Save in shards of this size, such as 5GB")
      ->type_name("SIZE");
  CLI::Option* follow = command->add_flag("--follow", arguments.follow,
                                          "Go on saving newer versions, until told to stop");
  command
      ->add_option("--timeout", arguments.timeout_seconds,
                   "How long to wait for the server and its first version")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 86400))
      ->excludes(follow)
      ->capture_default_str();
  return command;
}

CLI::App* add_status(CLI::App& app, StatusArguments& arguments) {
  CLI::App* command = app.add_subcommand(
      "status", "Show a served store's version, and how its followers are doing");
  command->add_option("address", arguments.address, server_help)->required();
  CLI::Option* json = command->add_flag("--json", arguments.json, "Report in JSON");
  command->add_flag("--prometheus", arguments.prometheus, "Report in Prometheus's text format")
      ->excludes(json);
  command->add_option("--timeout", arguments.timeout_seconds, "How long to wait for the answer")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 3600))
      ->capture_default_str();
  return command;
}

ExitStatus run(int argc, char** argv) {
  CLI::App app("Keeps named arrays replicated on every device of a job.", "repliq");
  app.set_version_flag("--version", "repliq " REPLIQ_VERSION);
  app.require_subcommand(1);
  const std::string checkpoint_help =
      "A safetensors file, the index of a sharded set, or a Hugging Face folder";
  const std::string devices_help =
      "auto, host[:N] or cuda[:LIST]; by default, GPUs if there are any";

  ReplicateArguments replication;
  CLI::App* replicate_command = app.add_subcommand(
      "replicate", "Load a checkpoint onto every device of the job, and verify the replicas");
  replicate_command->add_option("checkpoint", replication.checkpoint, checkpoint_help)->required();
  replicate_command->add_option("--devices", replication.devices, devices_help)
      ->type_name("DEVICES");
  CLI::Option* save =
      replicate_command
          ->add_option(
              "--save", replication.save,
              "Write PATH from one rank per node, or from every rank if it has {rank} in it")
          ->type_name("PATH");
  replicate_command
      ->add_option("--shard-bytes", replication.shard_bytes,
                   "Save in shards of this size, such as 5GB")
      ->type_name("SIZE")
      ->needs(save);
  replicate_command->add_flag("--lazy", replication.lazy,
                              "Let each rank fetch the arrays, in place of a broadcast");
  replicate_command->add_flag("--json", replication.json, "Report in JSON");

  InspectArguments inspection;
  CLI::App* inspect_command =
      app.add_subcommand("inspect", "Check a checkpoint's headers, and list its arrays");
  inspect_command->add_option("checkpoint", inspection.checkpoint, checkpoint_help)->required();
  inspect_command->add_flag("--json", inspection.json, "Report in JSON");

  DoctorArguments examination;
  CLI::App* doctor_command = app.add_subcommand(
      "doctor", "Say whether this job and its machines are fit to run, and how to mend them");
  doctor_command->add_option("--devices", examination.devices, devices_help)->type_name("DEVICES");
  doctor_command
      ->add_option("--timeout", examination.timeout_seconds, "How long a transfer may stand still")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 3600))
      ->capture_default_str();
  doctor_command->add_flag("--json", examination.json, "Report in JSON");

  ServeArguments serving;
  const CLI::App* serve_command = add_serve(app, serving, checkpoint_help);
  FetchArguments fetching;
  const CLI::App* fetch_command = add_fetch(app, fetching);
  StatusArguments asking;
  const CLI::App* status_command = add_status(app, asking);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    if (speaks_for_job()) app.exit(request);
    return exit_done;
  } catch (const CLI::ParseError& error) {
    const bool unknown_command = argc > 1 && app.get_subcommands().empty();
    const std::string cause =
        unknown_command ? std::string("unknown command ") + argv[1] : error.what();
    return fail_together(cause + "; see repliq --help", exit_bad_usage);
  }
  if (serve_command->parsed()) return serve(serving);
  if (fetch_command->parsed()) return fetch(fetching);
  if (status_command->parsed()) return status(asking);
  if (doctor_command->parsed()) return doctor(examination);
  return replicate_command->parsed() ? replicate(replication) : inspect(inspection);
}

}  // namespace

int main(int argc, char** argv) {
  // So that a write past `ulimit -f` is an error with a message.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  try {
    const ExitStatus status = run(argc, argv);
    if (std::fflush(stdout) == 0) return status;
    std::perror("repliq: cannot write to stdout");
    return exit_failed;
  } catch (const std::exception& error) {
    abort_job(error.what());
  }
}
