// One C++ Publisher or Subscriber, for cpp_client.py. Each line of input is a
// call in JSON, and gets a line of output. Tensors lie in the memory file whose
// descriptor is the only argument.
#include <iostream>
#include <nlohmann/json.hpp>

#include "clients/cpp/publisher.h"
#include "clients/cpp/subscriber.h"

namespace unstick {
namespace {

using Json = nlohmann::json;

// A protocol message travels as the list of its bytes.
template <typename Message>
Message MessageIn(const Json& list) {
  const auto bytes = list.get<std::vector<uint8_t>>();
  Message message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    std::abort();
  }
  return message;
}

template <typename Tensor>
std::vector<Tensor> TensorsIn(const Json& call, std::byte* memory) {
  std::vector<Tensor> tensors;
  for (const Json& given : call.value("tensors", Json::array())) {
    Tensor& tensor = tensors.emplace_back();
    given.at("name").get_to(tensor.name);
    tensor.dtype = static_cast<Dtype>(given.at("dtype").get<int>());
    given.at("shape").get_to(tensor.shape);
    given.at("strides").get_to(tensor.strides);
    tensor.data = memory + given.at("address").get<uint64_t>();
    if (given.contains("offset")) {
      tensor.region =
          Box{given.at("offset").get<Shape>(), given.at("extent").get<Shape>()};
    } else if (given.contains("start")) {
      tensor.region = FlatRange{given.at("start"), given.at("count")};
    }
  }
  return tensors;
}

class RemoteClient {
 public:
  explicit RemoteClient(int memory_file) : memory_file_(memory_file) {}

  Json Answer(const Json& call) {
    answer_ = {{"warnings", Json::array()}};
    const absl::Status status = Obey(call);
    answer_["code"] = status.raw_code();
    answer_["message"] = MessageOf(status);
    answer_["held"] = subscriber_ != nullptr ? subscriber_->held() : 0;
    return answer_;
  }

 private:
  absl::Status Obey(const Json& call) {
    const std::string name = call.at("call");
    if (name == "Publisher") return ConnectPublisher(call);
    if (name == "Subscriber") return ConnectSubscriber(call);
    if (name == "Report") {
      return subscriber_->Report(MessageIn<v1::LoadReport>(call.at("report")));
    }
    ASSIGN_OR_RETURN(const Mapping mapping,
                     Mapping::Create(memory_file_, call.at("memory_size"),
                                     /*writable=*/true));
    std::byte* memory = mapping.bytes().data();
    if (name == "Publish") {
      return Note(publisher_->Publish(TensorsIn<MasterTensor>(call, memory),
                                      call.at("step")));
    }
    const auto targets = TensorsIn<TargetTensor>(call, memory);
    if (name == "LoadInto") return Load(targets, call);
    ASSIGN_OR_RETURN(const auto declared, CallerTensors::Of<void>(targets, {}));
    return subscriber_->Declare(declared.layout());
  }

  template <typename Options>
  Options OptionsIn(const Json& call) {
    Options options;
    ConnectOptions& connect = options.connect;
    call.at("address").get_to(connect.address);
    connect.transport = call.at("transport");
    connect.timeout = call.value("timeout", connect.timeout);
    connect.connect_timeout =
        call.value("connect_timeout", connect.connect_timeout);
    connect.on_warning = [this](const std::string& warning) {
      answer_["warnings"].push_back(warning);
    };
    options.rank = call.value("rank", options.rank);
    options.world_size = call.value("world_size", options.world_size);
    return options;
  }

  absl::Status ConnectPublisher(const Json& call) {
    auto options = OptionsIn<PublisherOptions>(call);
    Settings& settings = options.settings;
    options.launch = call.value("launch", "");
    settings.afresh = call.value("afresh", false);
    if (call.contains("seed")) settings.seed = call.at("seed").get<uint64_t>();
    if (call.contains("keep")) settings.keep = call.at("keep").get<Patterns>();
    if (call.contains("mode")) settings.mode = call.at("mode").get<Mode>();
    if (call.contains("format")) {
      settings.format = call.at("format").get<Format>();
    }
    ASSIGN_OR_RETURN(publisher_, Publisher::Connect(std::move(options)));
    return absl::OkStatus();
  }

  absl::Status ConnectSubscriber(const Json& call) {
    auto options = OptionsIn<SubscriberOptions>(call);
    options.name = call.value("name", "");
    options.lease = call.value("lease", options.lease);
    options.deltas = call.value("deltas", options.deltas);
    ASSIGN_OR_RETURN(subscriber_, Subscriber::Connect(std::move(options)));
    return absl::OkStatus();
  }

  absl::Status Load(std::span<const TargetTensor> targets, const Json& call) {
    LoadOptions options = {.version = call.value("version", uint64_t{0}),
                           .newer_than = call.value("newer_than", uint64_t{0}),
                           .part = call.value("part", false),
                           .kept = call.value("kept", false)};
    if (call.contains("timeout")) {
      options.timeout = call.at("timeout").get<double>();
    }
    if (call.contains("identity")) {
      options.identity = MessageIn<v1::VersionIdentity>(call.at("identity"));
    }
    return Note(subscriber_->LoadInto(targets, options));
  }

  absl::Status Note(const absl::StatusOr<v1::Version>& version) {
    RETURN_IF_ERROR(version.status());
    const std::string bytes = version->SerializeAsString();
    answer_["version"] = std::vector<uint8_t>(bytes.begin(), bytes.end());
    return absl::OkStatus();
  }

  const int memory_file_;
  Json answer_;
  std::unique_ptr<Publisher> publisher_;
  std::unique_ptr<Subscriber> subscriber_;
};

}  // namespace
}  // namespace unstick

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 2) return 2;
  unstick::RemoteClient client(std::stoi(argv[1]));
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << client.Answer(nlohmann::json::parse(line)) << '\n'
              << std::flush;
  }
}
