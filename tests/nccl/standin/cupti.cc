// The real CUPTI needs a real driver. This one refuses to start, so that torch's profiler goes
// on with the host's events alone.
namespace {
constexpr int kNotInitialized = 15;
}

#define REFUSE(name) \
  extern "C" int name() { return kNotInitialized; }

REFUSE(cuptiSubscribe)
REFUSE(cuptiSubscribe_v2)
REFUSE(cuptiActivityRegisterCallbacks)
REFUSE(cuptiActivityRegisterTimestampCallback)
REFUSE(cuptiActivitySetAttribute)
REFUSE(cuptiActivityEnable)
REFUSE(cuptiActivityDisable)
REFUSE(cuptiActivityFlushAll)
REFUSE(cuptiActivityPushExternalCorrelationId)
REFUSE(cuptiActivityPopExternalCorrelationId)
REFUSE(cuptiGetVersion)
REFUSE(cuptiFinalize)

extern "C" int cuptiGetResultString(int, const char **text) {
  *text = "CUPTI_ERROR_NOT_INITIALIZED";
  return 0;
}
