#include "bridge/access/certificate.h"

#include <absl/cleanup/cleanup.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/credentials.h"
#include "base/text.h"

namespace unstick {

bool Certificate::HasExpired() const {
  const X509* own = SSL_CTX_get0_certificate(context.get());
  return X509_cmp_current_time(X509_get0_notAfter(own)) < 0;
}

bool Certificate::IsEarly() const {
  const X509* own = SSL_CTX_get0_certificate(context.get());
  return X509_cmp_current_time(X509_get0_notBefore(own)) > 0;
}

absl::StatusOr<Certificate> Certificate::Read(const std::string& chain_file,
                                              const std::string& key_file) {
  Certificate read;
  ASSIGN_OR_RETURN(read.chain, ReadSecretFile(chain_file));
  ASSIGN_OR_RETURN(read.key, ReadSecretFile(key_file));
  const absl::Cleanup forget = ERR_clear_error;
  read.context.reset(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX* context = read.context.get();
  if (context == nullptr) return Internal("OpenSSL cannot start");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
  // By default it would ask for a passphrase at the terminal.
  SSL_CTX_set_default_passwd_cb(context,
                                [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context, chain_file.c_str()) != 1) {
    return Invalid("--tls-cert: {} holds no usable certificate in PEM",
                   Printable(chain_file));
  }
  if (read.HasExpired()) {
    return Invalid("--tls-cert: {} has expired", Printable(chain_file));
  }
  if (SSL_CTX_use_PrivateKey_file(context, key_file.c_str(),
                                  SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    return Invalid(
        "--tls-key: {} is not the key of {}, in PEM and with no passphrase",
        Printable(key_file), Printable(chain_file));
  }
  return read;
}

}  // namespace unstick
