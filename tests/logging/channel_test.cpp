#include <thread>

#include "observers.h"
#include "refold/logging/atomic_file.h"

namespace refold {
namespace {

TEST(Channels, AreOffAndFormatNothingByDefault) {
  CapturedLogs logs;
  int evaluated = 0;
  REFOLD_LOG(channels::guards, "{}", ++evaluated);
  EXPECT_EQ(evaluated, 0);
  EXPECT_THAT(logs.lines, IsEmpty());
}

TEST(Channels, ASpecSetsLevelsAndReplacesTheLast) {
  CapturedLogs logs("guards, +cache,-ops");
  EXPECT_TRUE(channels::guards.enabled(Level::info));
  EXPECT_FALSE(channels::guards.enabled(Level::detail));
  EXPECT_TRUE(channels::cache.enabled(Level::detail));
  EXPECT_FALSE(channels::ops.enabled(Level::warning));
  set_logs("hierarchical_compile");
  EXPECT_TRUE(channels::hierarchical_compile.enabled(Level::detail));
  EXPECT_FALSE(channels::guards.enabled());
}

TEST(Channels, AnUnknownNameListsTheValidOnesAndChangesNothing) {
  CapturedLogs logs("guards");
  EXPECT_THAT(error_of<UsageError>([] { set_logs("cache,gards"); }),
              AllOf(HasSubstr("gards"), HasSubstr("hierarchical_compile")));
  EXPECT_TRUE(channels::guards.enabled());
  EXPECT_FALSE(channels::cache.enabled());
}

TEST(Channels, AFrontEndAddsChannelsAndAliasesThatHelpLists) {
  const Channel& lowering = register_channel("toy.lowering", "How nodes are lowered");
  register_log_alias("toy", "All of the toy compiler", {"toy.lowering", "guards"});
  CapturedLogs logs("toy,help");
  EXPECT_TRUE(lowering.enabled() && channels::guards.enabled());
  EXPECT_THAT(logs.lines, AllOf(Contains(HasSubstr("How nodes are lowered")),
                                Contains(HasSubstr("All of the toy compiler"))));
  EXPECT_THROW(register_channel("guards", ""), UsageError);
}

TEST(Channels, ANameCannotForgeALineOrDriveTheTerminal) {
  CapturedLogs logs("ops");
  REFOLD_LOG(channels::ops, "{}", "a\n[refold:ops] b\x1b[2J");
  EXPECT_THAT(logs.lines, ElementsAre("[refold:ops] a\\n[refold:ops] b\\x1b[2J"));
}

TEST(Channels, TheDefaultSinkCanBeAFile) {
  const ScratchFolder folder;
  set_log_file(folder.path / "log");
  warn("into the file");
  set_log_file("");
  EXPECT_THAT(contents_of(folder.path / "log"), HasSubstr("into the file"));
}

TEST(ChannelThreads, SwitchWhileOthersLog) {
  CapturedLogs logs("guards");
  {
    const std::jthread switcher([] {
      for (int turn = 0; turn < 200; ++turn) set_logs(turn % 2 == 0 ? "guards,ops" : "guards");
    });
    const auto write = [] {
      for (int line = 0; line < 200; ++line) REFOLD_LOG(channels::guards, "{}", line);
    };
    const std::jthread first(write);
    const std::jthread second(write);
  }
  EXPECT_EQ(logs.lines.size(), 400);
}

TEST(AtomicFile, LeavesTheOldContentsUntilItIsCommitted) {
  const ScratchFolder folder;
  write_file_atomically(folder.path / "a", "old");
  AtomicFile(folder.path / "a").write("abandoned");
  EXPECT_EQ(contents_of(folder.path / "a"), "old");
  EXPECT_THAT(folder.files(), ElementsAre("a"));
  EXPECT_THAT(error_of<IoError>([&] { write_file_atomically(folder.path / "no/b", ""); }),
              HasSubstr("no/b"));
}

TEST(AtomicFile, IsPrivateWhileItIsWrittenIfItsDestinationWillBe) {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const auto is_private = [](const AtomicFile& file) {
    return fs::status(file.temporary_path()).permissions() == fs::perms{0600};
  };
  AtomicFile first(folder.path / "a", fs::perms{0600});
  EXPECT_TRUE(is_private(first));
  first.commit();
  EXPECT_TRUE(is_private(AtomicFile(folder.path / "a")));
  EXPECT_TRUE(is_private(AtomicFile("/dev/null")));
}

}  // namespace
}  // namespace refold
