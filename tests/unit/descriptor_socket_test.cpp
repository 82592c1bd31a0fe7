#include "net/descriptor_socket.hpp"

#include <unistd.h>

#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::DescriptorSocket;

/// A socket's peer is whoever the user was when it listened or connected.
class AsNobody {
 public:
  AsNobody() : changed_(seteuid(65534) == 0) {}
  ~AsNobody() { EXPECT_TRUE(!changed_ || seteuid(0) == 0); }
  explicit operator bool() const { return changed_; }

 private:
  bool changed_;
};

TEST(DescriptorSocket, PassesADescriptorWithinOneUser) {
  DescriptorSocket socket;
  DescriptorSocket::send(socket.address(), 7, STDERR_FILENO);
  const auto received = socket.receive();
  ASSERT_TRUE(received);
  EXPECT_EQ(received->sender, 7);
}

TEST(DescriptorSocket, GivesNoneToAnotherUserAndTakesNoneFromOne) {
  std::optional<DescriptorSocket> theirs;
  {
    const AsNobody stranger;
    if (!stranger) GTEST_SKIP() << "needs root, to be another user";
    theirs.emplace();
    DescriptorSocket::send(theirs->address(), 1, STDERR_FILENO);
  }
  EXPECT_FALSE(theirs->receive()) << "as root, took what another user sent";
  EXPECT_THAT(message_of([&] { DescriptorSocket::send(theirs->address(), 0, STDERR_FILENO); }),
              HasSubstr("another user"));
}

}  // namespace
}  // namespace repliq::test
