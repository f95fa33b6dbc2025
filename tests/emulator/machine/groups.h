// One thread's asynchronous operations, which it commits in groups and waits for oldest first.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace emulator {

template <class Operation>
class Groups {
 public:
  void add(Operation operation) { open_.push_back(std::move(operation)); }
  void commit() { committed_.push_back(std::exchange(open_, {})); }

  // Removes and returns the operations of all but the last `pending` committed groups.
  std::vector<Operation> take_all_but(size_t pending) {
    std::vector<Operation> due;
    for (; committed_.size() > pending; committed_.erase(committed_.begin())) {
      for (Operation& operation : committed_.front()) due.push_back(std::move(operation));
    }
    return due;
  }

 private:
  std::vector<Operation> open_;
  std::vector<std::vector<Operation>> committed_;
};

}  // namespace emulator
