#include "bridge/server/tls_credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/mutex.h"
#include "base/text.h"

namespace unstick {
namespace {

std::string_view TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)),
          GRPC_SLICE_LENGTH(slice)};
}

void TurnAwayStrangers(void* gate, grpc_auth_context* /*context*/,
                       const grpc_metadata* metadata, size_t count,
                       grpc_process_auth_metadata_done_cb done, void* call) {
  std::string_view authorization;
  for (const grpc_metadata& one : std::span(metadata, count)) {
    if (TextOf(one.key) != "authorization") continue;
    authorization = TextOf(one.value);
    break;
  }
  const absl::Status verdict =
      static_cast<Gate*>(gate)->Check({}, authorization, Right::kSeeStats);
  done(call, nullptr, 0, nullptr, 0,
       static_cast<grpc_status_code>(verdict.code()),
       Printable(MessageOf(verdict)).c_str());
}

class RenewedTls final : public grpc::ServerCredentials {
 public:
  explicit RenewedTls(Gate& gate) : gate_(gate) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/)
      override {}

 private:
  // It is called once.
  int AddPortToServer(const std::string& name, grpc_server* server) override {
    grpc_server_credentials* credentials =
        grpc_ssl_server_credentials_create_with_options(
            grpc_ssl_server_credentials_create_options_using_config_fetcher(
                GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE, Fetch, this));
    grpc_server_credentials_set_auth_metadata_processor(
        credentials, {TurnAwayStrangers, nullptr, &gate_});
    const int port =
        grpc_server_add_http2_port(server, name.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config) {
    const auto renewed = static_cast<RenewedTls*>(self)->TakeIfNew();
    if (renewed == nullptr) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair pair = {renewed->key.c_str(),
                                             renewed->chain.c_str()};
    // It insists on authorities for clients, though they show no certificate.
    *config =
        grpc_ssl_server_certificate_config_create(pair.cert_chain, &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  std::shared_ptr<const Certificate> TakeIfNew() {
    const MutexLock lock(mutex_);
    const auto before = std::exchange(given_, gate_.certificate());
    return given_ != before ? given_ : nullptr;
  }

  Gate& gate_;
  Mutex mutex_;
  std::shared_ptr<const Certificate> given_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> TlsCredentialsOf(Gate& gate) {
  return std::make_shared<RenewedTls>(gate);
}

}  // namespace unstick
