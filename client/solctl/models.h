// The commands that take a model's file.
#pragma once

#include "client/daemon.h"

namespace sol::solctl {

struct ModelJob {
  std::vector<std::string> files;  // These two are inputs.
  std::vector<std::string> inputs;
  std::vector<std::string> shapes;
  std::string device = "cpu";
  unsigned index = 0;
  unsigned threads = 0;
  double budgetSeconds = 10;
  bool autotuning = true;
  std::string folder = ".";
  std::string via;
  std::string name;  // These three are for deployments.
  std::string system;
  bool isStatic = false;
};

// These three return a report.
std::string compileModel(const std::string& path, const ModelJob& job, const client::Manner& manner);
std::string runModel(const std::string& path, const ModelJob& job, const client::Manner& manner);
std::string deployModel(const std::string& path, const ModelJob& job, const client::Manner& manner);

// The number of the remote device that the job names, if it does.
std::optional<uint32_t> remoteOf(const ModelJob& job);

// Of a model's networks, which it compiles. For what is no file and may be a hash, that.
std::vector<std::string> hashesOf(const std::string& subject, const ModelJob& job, const client::Manner& manner);

}  // namespace sol::solctl
