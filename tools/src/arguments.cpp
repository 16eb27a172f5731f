// Declares the commands and flags to CLI11, which no other file includes.
#include "arguments.h"

#include <CLI/CLI.hpp>
#include <map>

#include "refold/logging/channel.h"
#include "refold/logging/error.h"

namespace refold::tools {
namespace {

constexpr const char* footer =
    R"(FILE is a .pt2 archive, a model.json from one, or refold's text form.
Exit codes: 0 done; 1 done, with a failed node or a difference; 2 nothing was done.
Environment: REFOLD_LOGS=SPEC, REFOLD_LOGS_OUT=FILE, REFOLD_TRACE=DIR, NO_COLOR.
`refold COMMAND --help` lists a command's flags, and `refold --logs help` the log channels.)";

/// One command, to which its flags are added in groups.
class Syntax {
 public:
  Syntax(CLI::App& parent, Invocation& to, Command command, const char* name, const char* purpose)
      : app_(*parent.add_subcommand(name, purpose)), to_(to) {
    app_.footer("");
    app_.callback([&to, command] { to.command = command; });
    flag("--json", to.json, "Print one JSON document in place of the report");
    add_logs(app_, to);
  }

  static void add_logs(CLI::App& app, Invocation& to) {
    app.add_option_function<std::string>(
           "--logs", [&to](const std::string& spec) { to.logs = spec; },
           "Log channels, such as hierarchical_compile,+cache")
        ->type_name("SPEC")
        ->take_last();
  }

  Syntax& flag(const char* name, bool& value, const char* purpose) {
    app_.add_flag(name, value, purpose);
    return *this;
  }

  Syntax& operand(const char* name, std::string& value, const char* purpose) {
    path(name, value, purpose)->type_name("")->required();
    return *this;
  }

  Syntax& reads(const char* name = "FILE") {
    operand(name, to_.job.file, "The program to read");
    app_.add_option("--model", to_.job.model, "Which model, in an archive that holds several")
        ->type_name("NAME");
    app_.add_option("--pure", to_.job.pure,
                    "Declare that a custom operator has no effects and returns fresh tensors")
        ->type_name("OP")
        ->allow_extra_args(false);
    return *this;
  }

  Syntax& propagates() {
    app_.add_flag("--no-cache", to_.job.no_cache, "Turn the dispatch cache off");
    app_.add_flag("--crosscheck", to_.job.crosscheck, "Recompute and compare every hit");
    return *this;
  }

  Syntax& repeats() {
    return count("--repeat", to_.repeat, "Make N passes, the first with an empty cache");
  }

  Syntax& folds() {
    flag("--marked-only", to_.job.marked_only, "Merge marked regions, and look for no new ones");
    flag("--lift-numbers", to_.job.lift_numbers,
         "Make an operand of a number that differs between copies");
    count("--min-nodes", to_.job.min_nodes, "The smallest region that is worth a call");
    count("--depth", to_.job.depth, "How deeply new regions may nest");
    path("--html", to_.job.html, "Also write the report as a self-contained page")
        ->type_name("OUT");
    return flag("--all", to_.all, "List everything in the report, not only the first of each kind");
  }

  Syntax& writes() {
    path("-o,--output", to_.job.output, "The file to write")->type_name("OUT")->required();
    static const std::map<std::string, FileFormat> formats{
        {"pt2", FileFormat::pt2}, {"json", FileFormat::json}, {"text", FileFormat::text}};
    const auto choose = [&job = to_.job](const std::string& name) {
      job.format = formats.at(name);
    };
    app_.add_option_function<std::string>("--format", choose,
                                          "By default that of OUT's extension, or else of FILE")
        ->check(CLI::IsMember(formats).description(""))
        ->type_name("pt2|json|text");
    return *this;
  }

 private:
  CLI::Option* path(const char* name, std::string& value, const char* purpose) {
    return app_.add_option(name, value, purpose)->check([](const std::string& text) {
      return text.empty() ? "the file name is empty" : "";
    });
  }

  template <class Count>
  Syntax& count(const char* name, Count& value, const char* purpose) {
    app_.add_option_function<int64_t>(
            name, [&value](int64_t given) { value = static_cast<size_t>(given); }, purpose)
        ->check(CLI::Range(int64_t{1}, int64_t{UINT32_MAX}).description(""))
        ->type_name("N");
    return *this;
  }

  CLI::App& app_;
  Invocation& to_;
};

void declare_commands(CLI::App& app, Invocation& to) {
  Syntax(app, to, Command::analyze, "analyze", "Report what is shared, what is not, and why")
      .reads()
      .propagates()
      .folds();
  Syntax(app, to, Command::propagate, "propagate", "Compute every value's metadata from the inputs")
      .reads()
      .propagates()
      .repeats();
  Syntax(app, to, Command::fold, "fold", "Write the deduplicated program")
      .reads()
      .writes()
      .propagates()
      .folds();
  Syntax(app, to, Command::inline_calls, "inline", "Write the program with its calls expanded")
      .reads()
      .writes()
      .propagates();
  Syntax(app, to, Command::diff, "diff", "Say where two programs first differ in structure")
      .reads("A")
      .operand("B", to.other_file, "The program to compare it with")
      .propagates();
  Syntax(app, to, Command::print, "print", "Print the text form")
      .reads()
      .flag("--no-locations", to.no_locations, "Leave out source lines and modules")
      .flag("--stacks", to.stacks, "Include whole source stacks");
  Syntax(app, to, Command::ops, "ops", "List the operators that have a rule");
}

[[noreturn]] void throw_usage(const CLI::App& app, std::string problem) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  if (!chosen.empty())
    throw UsageError(problem + "; see 'refold " + chosen.front()->get_name() + " --help'");
  const std::vector<std::string> unused = app.remaining();
  if (!unused.empty() && !unused.front().starts_with('-'))
    problem = "'" + unused.front() + "' is not a command";
  problem += "; the commands are";
  for (const CLI::App* command : app.get_subcommands({}))
    problem += " " + command->get_name() + ",";
  throw UsageError(problem + " and 'refold --help' describes them");
}

}  // namespace

Invocation parse_arguments(int argc, const char* const* argv) {
  Invocation invocation;
  CLI::App app("Finds the repeated regions of a model's graph, so that each is compiled once.",
               "refold");
  app.footer(footer);
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", "refold " REFOLD_VERSION);
  Syntax::add_logs(app, invocation);
  declare_commands(app, invocation);
  try {
    if (argc > 1) app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return {.reply = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.reply = std::string(version.what()) + "\n"};
  } catch (const CLI::ParseError& error) {
    throw_usage(app, error.what());
  }
  if (invocation.command != Command::reply) return invocation;
  if (invocation.logs == "help") return {.reply = log_help()};
  throw_usage(app, "no command was given");
}

}  // namespace refold::tools
