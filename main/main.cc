// The `unstick` executable: the one place where the bridge and clients meet.
#include <absl/synchronization/mutex.h>
#include <grpc/support/log.h>
#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/process.h"
#include "base/text.h"
#include "bridge/transport/link_process.h"
#include "checkpoint/staged_output.h"
#include "clients/engine_link/engine_link_process.h"
#include "main/flags.h"
#include "main/server_log.h"

namespace unstick {
namespace {

// Blocks the signals that end a process, in this thread and all that it
// starts. One that is ignored, as under nohup, stays ignored.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

// Clients cost descriptors, and so do a large checkpoint's files.
void RaiseFileLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::StatusOr<int> Serve(const ServiceCommand& command,
                          const sigset_t& stop_signals) {
  umask(S_IRWXG | S_IRWXO);
  std::signal(SIGPIPE, SIG_IGN);
  // Each session has a thread, and each arena keeps its last large message.
  mallopt(M_ARENA_MAX, 8);
  StartServerLog();

  ASSIGN_OR_RETURN(const auto service, command.start(command.options));
  bool announced = false;
  timespec pause = {};
  while (sigtimedwait(&stop_signals, nullptr, &pause) < 0 &&
         (command.exit_with == 0 || IsRunning(command.exit_with))) {
    ASSIGN_OR_RETURN(const bool ready, service->Check());
    pause.tv_nsec = ready ? 100'000'000 : 2'000'000;
    if (!ready || std::exchange(announced, true)) continue;
    std::fputs(ReadyLines(*service).c_str(), stdout);
    std::fflush(stdout);
  }
  spdlog::info("stopping");
  return 0;
}

absl::StatusOr<int> RunClient(const ClientCommand& command,
                              sigset_t stop_signals) {
  std::thread([stop_signals] {
    int signal = 0;
    sigwait(&stop_signals, &signal);
    StagedOutput::AbandonAll();
    // Dies of the signal, so that a shell loop around it stops too.
    pthread_sigmask(SIG_UNBLOCK, &stop_signals, nullptr);
    std::raise(signal);
  }).detach();
  return command.run(command.arguments);
}

int Main(int argc, char** argv) {
  // Debian's Abseil would look for deadlocks at every one of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // gRPC's own would wait for a dead name server, even for a name in
  // /etc/hosts. NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads
  // yet.
  setenv("GRPC_DNS_RESOLVER", "native", /*overwrite=*/0);
  // A command says in one message of its own what went wrong.
  gpr_set_log_function([](gpr_log_func_args* entry) {
    spdlog::debug("gRPC: {}", entry->message);
  });
  if (argc == 2 && std::string_view(argv[1]) == kLinkCommand) RunLinkProcess();
  if (argc == 2 && std::string_view(argv[1]) == kEngineLinkCommand) {
    RunEngineLinkProcess();
  }
  const Command command = ParseFlags(argc, argv);
  if (const auto* exit = std::get_if<Exit>(&command)) return exit->code;
  const sigset_t stop_signals = BlockStopSignals();
  std::signal(SIGXFSZ, SIG_IGN);  // The write then fails, and is cleaned up.
  RaiseFileLimit();
  const auto* service = std::get_if<ServiceCommand>(&command);
  const absl::StatusOr<int> code =
      service != nullptr
          ? Serve(*service, stop_signals)
          : RunClient(*std::get_if<ClientCommand>(&command), stop_signals);
  const std::string message =
      code.ok() ? "" : "unstick: " + Printable(MessageOf(code.status())) + "\n";
  if (service != nullptr) {
    FinishServerLog(message);
  } else {
    std::fputs(message.c_str(), stderr);
  }
  return code.value_or(1);
}

}  // namespace
}  // namespace unstick

// NOLINTNEXTLINE(bugprone-exception-escape): only if we misdeclare a flag.
int main(int argc, char** argv) { return unstick::Main(argc, argv); }
