#pragma once

#include "tools/convert/export.h"
#include "tools/convert/import.h"

namespace CLI {
class App;
}

// The commands that exchange models with other tools, as one process.
namespace cinch::launch {

void declare_import(CLI::App& app, tools::convert::ImportRequest& request);
void declare_export(CLI::App& app, tools::convert::ExportRequest& request);

// These return the exit status, or throw.
int import_command(const tools::convert::ImportRequest& request);
int export_command(const tools::convert::ExportRequest& request);

}  // namespace cinch::launch
