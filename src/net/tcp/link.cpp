#include "net/tcp/link.hpp"

#include <algorithm>

#include <asio/redirect_error.hpp>
#include <asio/use_awaitable.hpp>

namespace repliq::detail {
namespace {

constexpr auto heartbeat_frame = static_cast<std::uint32_t>(Tag::liveness);
constexpr auto message_frame = static_cast<std::uint32_t>(Tag::replication);
constexpr auto payload_frame = static_cast<std::uint32_t>(Tag::fetched);

/// Only a server has manifests to send.
constexpr std::size_t largest_follower_message = 256 << 10;
/// With more messages than this unread, or unsent to a reader, a link reads no further.
constexpr std::ptrdiff_t longest_backlog = 64;

}  // namespace

void Link::send(Transfer transfer, Tag tag) {
  (carries_messages(tag) ? messages_ : payloads_).push_back(transfer);
  writer_wakeup_.cancel();
}

void Link::receive(Transfer transfer) {
  receives_.push_back(transfer);
  reader_wakeup_.cancel();
}

void Link::end(std::string cause, ErrorCode code) {
  if (!ending_) ending_ = {peer_, std::nullopt, code, std::move(cause)};
  std::error_code ignored;
  ignored = socket_.close(ignored);
  if (connection_) connection_->shut_down();
  reader_wakeup_.cancel();
  writer_wakeup_.cancel();
}

bool Link::tick(std::chrono::milliseconds time, std::chrono::milliseconds lease) {
  const auto has_risen = [](std::uint64_t& count, std::uint64_t now) {
    return std::exchange(count, now) != now;
  };
  const bool has_heard = connection_ && has_risen(bytes_read_, connection_->bytes_read());
  const bool has_sent = connection_ && has_risen(bytes_written_, connection_->bytes_written());
  silent_ = has_heard || is_paused_ ? std::chrono::milliseconds() : silent_ + time;
  blocked_ = has_sent || !is_writing_ ? std::chrono::milliseconds() : blocked_ + time;
  if (std::max(silent_, blocked_) > lease) {
    end(fmt::format("it has {} nothing for {} s", silent_ > lease ? "said" : "read",
                    in_seconds(lease)));
    ending_.value().outstayed_lease = true;
  }
  owes_heartbeat_ = !has_sent;
  writer_wakeup_.cancel();
  return has_heard;
}

asio::awaitable<void> Link::sleep_on(asio::steady_timer* wakeup) {
  std::error_code woken;
  co_await wakeup->async_wait(asio::redirect_error(asio::use_awaitable, woken));
}

asio::awaitable<void> Link::run() {
  has_writer_ = true;
  network_.spawn(write());
  try {
    co_await read();
  } catch (const std::exception& error) {
    end(error.what());
  }
  while (has_writer_) co_await sleep_on(&reader_wakeup_);
}

asio::awaitable<void> Link::wait_for_room() {
  using namespace std::chrono_literals;
  for (auto pause = 1ms;; pause = std::min(2 * pause, 100ms)) {
    is_paused_ = backlog_.use_count() > longest_backlog ||
                 (kind_ == Kind::reader && std::ssize(messages_) > longest_backlog);
    if (!is_paused_ || ending_) break;
    co_await network_.sleep(pause);
  }
}

asio::awaitable<void> Link::read() {
  for (std::size_t turn = 0; !ending_;) {
    co_await wait_for_room();
    const Connection::Header header = co_await connection_->read_header();
    if (header.tag == message_frame) {
      Message text = co_await connection_->read_text(
          header, kind_ == Kind::server ? largest_send : largest_follower_message);
      const auto held =
          std::make_shared<std::pair<Message, std::shared_ptr<char>>>(std::move(text), backlog_);
      listener_.on_message(peer_, {held, &held->first});
    } else if (header.tag == payload_frame && kind_ != Kind::reader) {
      while (receives_.empty() && !ending_) co_await sleep_on(&reader_wakeup_);
      if (ending_) break;
      const Transfer transfer = receives_.front();
      receives_.pop_front();
      if (transfer.bytes.size() != header.bytes)
        fail(ErrorCode::transport, "it sent {} bytes where {} were due", header.bytes,
             transfer.bytes.size());
      co_await connection_->read(transfer.bytes);
      listener_.on_finished(transfer.handle);
    } else if (header.tag != heartbeat_frame || header.bytes != 0) {
      fail(ErrorCode::transport, "it sent a frame of unknown kind");
    }
    // A stream of tiny frames must give way too.
    co_await network_.give_way_after(++turn % 16 == 0 ? largest_send : header.bytes);
  }
}

asio::awaitable<void> Link::write() {
  try {
    while (!ending_) {
      const std::uint32_t frame = messages_.empty() ? payload_frame : message_frame;
      std::deque<Transfer>& queue = messages_.empty() ? payloads_ : messages_;
      is_writing_ = std::exchange(owes_heartbeat_, false) || !queue.empty();
      if (!is_writing_) {
        co_await sleep_on(&writer_wakeup_);
      } else if (queue.empty()) {
        const std::span<const std::byte> nothing;
        co_await connection_->write_frame(nothing, heartbeat_frame);
      } else {
        const Transfer transfer = queue.front();
        queue.pop_front();
        const std::span<const std::byte> bytes = transfer.bytes;
        co_await connection_->write_frame(bytes, frame);
        listener_.on_finished(transfer.handle);
        co_await network_.give_way_after(bytes.size());
      }
    }
  } catch (const std::exception& error) {
    end(error.what());
  }
  has_writer_ = false;
  reader_wakeup_.cancel();
}

}  // namespace repliq::detail
