#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <string>
#include <unordered_map>

namespace kiln {

// A queue in which clients take turns, however much each has put in. Not thread-safe.
template <typename Item>
class FairQueue {
 public:
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  void Push(const std::string& client, Item item) {
    const auto [lane, is_new] = by_client_.try_emplace(client);
    if (is_new) lane->second = lanes_.insert(lanes_.end(), Lane{client, {}});
    lane->second->items.push_back(std::move(item));
    ++size_;
  }

  // The oldest item of the client whose turn it is.
  Item Pop() {
    const auto lane = lanes_.begin();
    Item item = std::move(lane->items.front());
    lane->items.pop_front();
    lanes_.splice(lanes_.end(), lanes_, lane);
    NoteRemoval(lane);
    return item;
  }

  // The newest item of the client who has the most, so that one client cannot crowd out the rest.
  // A tie goes against the client whose turn is furthest off.
  Item Shed() {
    const auto length = [](const Lane& lane) { return lane.items.size(); };
    const auto longest = std::ranges::max_element(lanes_.rbegin(), lanes_.rend(), {}, length);
    Item item = std::move(longest->items.back());
    longest->items.pop_back();
    NoteRemoval(std::prev(longest.base()));
    return item;
  }

 private:
  struct Lane {
    std::string client;
    std::deque<Item> items;
  };
  using Position = std::list<Lane>::iterator;

  void NoteRemoval(Position lane) {
    --size_;
    if (!lane->items.empty()) return;
    by_client_.erase(lane->client);
    lanes_.erase(lane);
  }

  std::list<Lane> lanes_;  // In the order of their turns. None is empty.
  std::unordered_map<std::string, Position> by_client_;
  size_t size_ = 0;
};

}  // namespace kiln
