// What the rest of this folder needs from the channels and the sink.
#pragma once

#include <string_view>

#include "refold/logging/channel.h"

namespace refold::detail {

/// Hands one line to the current sink.
void emit_line(std::string_view channel, Level level, std::string_view message);

/// Says, once, what `REFOLD_LOGS` left to say: its unknown names, or the `help` listing.
void settle_logs_environment();

}  // namespace refold::detail
