#pragma once

#include <array>
#include <string_view>

#include <openssl/ssl.h>

#include "core/unique_handle.hpp"

namespace repliq::detail {

/// TLS 1.3 with a pre-shared key that is derived from the job's token. There are no certificates:
/// a handshake succeeds only if both sides have the token, and the token itself never travels.
class TlsContext {
 public:
  using Session = UniqueHandle<SSL*, SSL_free>;

  explicit TlsContext(std::string_view token);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;

  /// Over a connected, nonblocking socket. What is written leaves at a flush of its write BIO.
  Session start_session(int socket, bool is_server) const;

 private:
  static unsigned copy_key(SSL* session, unsigned char* key, unsigned room);

  std::array<unsigned char, 32> key_{};
  UniqueHandle<SSL_CTX*, SSL_CTX_free> context_;
};

}  // namespace repliq::detail
