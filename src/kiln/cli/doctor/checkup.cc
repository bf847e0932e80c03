#include "kiln/cli/doctor/checkup.h"

#include <cstdlib>
#include <future>
#include <iostream>
#include <thread>

#include "kiln/base/error.h"
#include "kiln/cli/flags.h"

namespace kiln::cli::doctor {

void Checkup::Note(std::string_view topic, std::string_view fact) {
  std::cout << Format("{:10}{}\n", topic, fact) << std::flush;
}

void Checkup::Problem(std::string_view topic, std::string_view cause, std::string_view remedy) {
  ++problems_;
  Note(topic, Format("PROBLEM: {}", cause));
  Note("", remedy);
}

bool Checkup::Check(std::string_view topic, std::string_view remedy,
                    std::function<std::string()> step) {
  try {
    Note(topic, Await(std::move(step)));
    return true;
  } catch (const std::exception& error) {
    Problem(topic, error.what(), remedy);
    return false;
  }
}

void Checkup::Conclude() const {
  if (problems_ == 0) {
    std::cout << "No problems found.\n";
    return;
  }
  std::cerr << Format("kiln: found {} problem{}\n", problems_, problems_ == 1 ? "" : "s");
  std::_Exit(1);  // Exit handlers could wait for a step that is stuck.
}

void Checkup::AwaitEnd(std::function<void()> step) const {
  std::packaged_task<void()> task(std::move(step));
  std::future<void> end = task.get_future();
  std::thread thread(std::move(task));
  if (end.wait_for(patience_) == std::future_status::timeout) {
    thread.detach();
    Fail(ErrorCode::kUnavailable, "no answer within {} s (--patience)", ShowSetting(patience_));
  }
  thread.join();
  end.get();
}

}  // namespace kiln::cli::doctor
