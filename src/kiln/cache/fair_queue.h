#pragma once

#include <algorithm>
#include <list>
#include <string>
#include <unordered_map>
#include <vector>

namespace kiln {

// A first-come queue: the last level of a FairQueue.
template <typename T>
class Line {
 public:
  using Item = T;

  size_t size() const { return items_.size(); }
  void Push(Item item) { items_.push_back(std::move(item)); }

  Item Pop() {
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  Item Shed() {
    Item item = std::move(items_.back());
    items_.pop_back();
    return item;
  }

  template <typename Condition>
  void Extract(const Condition& condition, std::vector<Item>& taken) {
    for (size_t left = size(); left > 0; --left) {
      Item item = Pop();
      condition(item) ? taken.push_back(std::move(item)) : Push(std::move(item));
    }
  }

 private:
  std::list<Item> items_;
};

// A queue in which owners take turns, however much each has put in. Each has a `Lane` of its own: a
// Line, or another FairQueue to share its turns out further. Not thread-safe.
template <typename Lane>
class FairQueue {
 public:
  using Item = Lane::Item;

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // `rest` is what the lane's own Push takes.
  template <typename... Rest>
  void Push(const std::string& owner, Rest&&... rest) {
    const auto [place, is_new] = by_owner_.try_emplace(owner);
    if (is_new) place->second = turns_.insert(turns_.end(), Turn{owner, {}});
    place->second->lane.Push(std::forward<Rest>(rest)...);
    ++size_;
  }

  // The oldest item of the owner whose turn it is.
  Item Pop() {
    const auto turn = turns_.begin();
    Item item = turn->lane.Pop();
    turns_.splice(turns_.end(), turns_, turn);
    NoteRemoval(turn, 1);
    return item;
  }

  // The newest item of the owner who has the most, so that one cannot crowd out the rest. A tie
  // goes against the owner whose turn is furthest off.
  Item Shed() {
    const auto length = [](const Turn& turn) { return turn.lane.size(); };
    const auto longest = std::ranges::max_element(turns_.rbegin(), turns_.rend(), {}, length);
    Item item = longest->lane.Shed();
    NoteRemoval(std::prev(longest.base()), 1);
    return item;
  }

  // Moves the items that meet the condition to `taken`.
  template <typename Condition>
  void Extract(const Condition& condition, std::vector<Item>& taken) {
    for (auto turn = turns_.begin(); turn != turns_.end();) {
      const size_t before = taken.size();
      turn->lane.Extract(condition, taken);
      NoteRemoval(turn++, taken.size() - before);
    }
  }

 private:
  struct Turn {
    std::string owner;
    Lane lane;
  };
  using Position = std::list<Turn>::iterator;

  void NoteRemoval(Position turn, size_t count) {
    size_ -= count;
    if (turn->lane.size() > 0) return;
    by_owner_.erase(turn->owner);
    turns_.erase(turn);
  }

  std::list<Turn> turns_;  // No lane is empty.
  std::unordered_map<std::string, Position> by_owner_;
  size_t size_ = 0;
};

}  // namespace kiln
