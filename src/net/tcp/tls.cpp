#include "net/tcp/tls.hpp"

#include <algorithm>

#include <openssl/err.h>
#include <openssl/hmac.h>

#include "core/fail.hpp"

namespace repliq::detail {
namespace {

/// Records are 16 KiB at most, and a system call for each would cost more than the cipher.
constexpr long socket_buffer_bytes = 256 << 10;
constexpr std::string_view key_identity = "repliq";

void check_openssl(bool succeeded) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  fail(ErrorCode::transport, "cannot set up TLS: {}", reason != nullptr ? reason : "no memory");
}

}  // namespace

TlsContext::TlsContext(std::string_view token) : context_(SSL_CTX_new(TLS_method())) {
  check_openssl(HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
                     reinterpret_cast<const unsigned char*>(key_identity.data()),
                     key_identity.size(), key_.data(), nullptr) != nullptr);
  SSL_CTX* context = context_.get();
  check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                SSL_CTX_set_app_data(context, this) == 1);
  // Other curves make a handshake many times as dear, and followers make many.
  check_openssl(SSL_CTX_set1_groups_list(context, "X25519:P-256") == 1);
  SSL_CTX_set_num_tickets(context, 0);
  // Frames state their lengths, so an end without TLS's own farewell hides no truncation.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, socket_buffer_bytes);

  SSL_CTX_set_psk_server_callback(
      context, [](SSL* session, const char* /*identity*/, unsigned char* key, unsigned room) {
        return copy_key(session, key, room);
      });
  SSL_CTX_set_psk_client_callback(
      context, [](SSL* session, const char* /*hint*/, char* identity, unsigned identity_room,
                  unsigned char* key, unsigned room) {
        identity[key_identity.copy(identity, identity_room - 1)] = '\0';
        return copy_key(session, key, room);
      });
}

unsigned TlsContext::copy_key(SSL* session, unsigned char* key, unsigned room) {
  const auto& self =
      *static_cast<const TlsContext*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(session)));
  if (room < self.key_.size()) return 0;
  std::ranges::copy(self.key_, key);
  return self.key_.size();
}

TlsContext::Session TlsContext::start_session(int socket, bool is_server) const {
  Session session(SSL_new(context_.get()));
  check_openssl(session && SSL_set_rfd(session.get(), socket) == 1);
  BIO* buffer = BIO_new(BIO_f_buffer());
  check_openssl(buffer != nullptr);
  SSL_set0_wbio(session.get(), buffer);
  BIO* sink = BIO_new_socket(socket, BIO_NOCLOSE);
  check_openssl(sink != nullptr && BIO_push(buffer, sink) != nullptr &&
                BIO_set_write_buffer_size(buffer, socket_buffer_bytes) == 1);
  // No authority is trusted, so a server that offers a certificate in place of the key is refused.
  if (!is_server) SSL_set_verify(session.get(), SSL_VERIFY_PEER, nullptr);
  is_server ? SSL_set_accept_state(session.get()) : SSL_set_connect_state(session.get());
  return session;
}

}  // namespace repliq::detail
