/* A stand-in libnvidia-ml.so.1, for real pynvml to load.
 *
 * Its state is the file $STAND_IN_NVML, one "key value" per line, read again whenever it changes.
 * A key is "name" or "GPU.name". "fail" and "fail-NAME" hold an NVML error code for every call or
 * for one; -1 blocks until the file changes, -2 also ignores SIGTERM, and -3 segfaults.
 * With $STANDIN_LEDGER, the processes and their memory are those of the stand-in for CUDA.
 * With -DOLD_DRIVER the functions of later drivers are left out.
 */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, MIG = 100 };
static __thread char state[1 << 18];

static int gpu_of(void *handle) { return (intptr_t)handle - 1; }

static const char *find(int gpu, const char *prefix, const char *name) {
  static __thread struct stat known;
  struct stat now;
  const char *path = getenv("STAND_IN_NVML");
  if (!stat(path, &now) && (now.st_ino != known.st_ino || now.st_mtim.tv_nsec != known.st_mtim.tv_nsec)) {
    FILE *file = fopen(path, "r");
    state[0] = '\n';
    state[1 + fread(state + 1, 1, sizeof state - 2, file)] = 0;
    fclose(file);
    known = now;
  }
  char key[80];
  int length = gpu < 0 ? sprintf(key, "\n%s%s ", prefix, name) : sprintf(key, "\n%d.%s%s ", gpu, prefix, name);
  const char *line = strstr(state, key);
  return line ? line + length : NULL;
}

static long long value(int gpu, const char *name, long long otherwise) {
  const char *text = find(gpu, "", name);
  return text ? atoll(text) : otherwise;
}

static int failure(int gpu, const char *name) {
  for (;; usleep(10000)) {
    const char *text = find(gpu, "fail-", name);
    int code = text ? atoi(text) : value(gpu, "fail", 0);
    if (code >= 0) return code;
    if (code == -2) signal(SIGTERM, SIG_IGN);
    if (code == -3) raise(SIGSEGV);
  }
}

struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };

static unsigned from_ledger(int gpu, struct process *out, unsigned room) {
  DIR *folder = opendir(getenv("STANDIN_LEDGER"));
  unsigned count = 0, pid, device;
  for (struct dirent *entry; count < room && (entry = readdir(folder));) {
    if (sscanf(entry->d_name, "%u.%u", &device, &pid) != 2 || device != gpu || kill(pid, 0)) continue;
    FILE *file = fdopen(openat(dirfd(folder), entry->d_name, O_RDONLY), "r");
    out[count] = (struct process){pid, 0, -1, -1};
    count += fscanf(file, "%llu", &out[count].memory) == 1;
    fclose(file);
  }
  closedir(folder);
  return count;
}

static u64 used(int gpu) {
  struct process all[64];
  u64 sum = value(gpu, "used", 0);
  for (int left = getenv("STANDIN_LEDGER") ? from_ledger(gpu, all, 64) : 0; left--;) sum += all[left].memory;
  return sum;
}

#define CALL(name) \
  int gpu = gpu_of(handle), code = failure(gpu, name); \
  if (code) return code
#define READING(function, type, name, otherwise) \
  int nvmlDeviceGet##function(void *handle, type *out) { \
    CALL(name); \
    *out = value(gpu, name, otherwise); \
    return 0; \
  }

/* A session holds a shared lock on the file "device", if one is named, as it holds a real GPU. */
int nvmlInitWithFlags(unsigned flags) {
  char path[256];
  int code = failure(-1, "init");
  const char *device = find(-1, "", "device");
  if (!code && device && sscanf(device, "%255s", path)) flock(open(path, O_RDONLY), LOCK_SH);
  return code;
}
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !snprintf(out, size, "580.65.06"); }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = value(-1, "count", 1), 0; }
int nvmlDeviceGetIndex(void *handle, unsigned *out) { return *out = gpu_of(handle), 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
  *out = (void *)(intptr_t)(index + 1);
  return failure(index, "handle");
}
int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
  CALL("name");
  return !snprintf(out, size, gpu < MIG ? "Stand-in 80GB" : "Stand-in MIG 1g.10gb");
}
int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
  CALL("uuid");
  return !snprintf(out, size, "GPU-%08x-0000-0000-0000-000000000000", gpu);
}
int nvmlDeviceGetPciInfo_v3(void *handle, char *out) {
  CALL("pci");
  ((unsigned *)(out + 16))[1] = 0x10 + gpu;
  sprintf(out + 36, "00000000:%02X:00.0", 0x10 + gpu);
  return 0;
}
int nvmlDeviceGetMemoryInfo(void *handle, u64 *out) {
  CALL("memory");
  out[0] = value(gpu, "total", 80LL << 30);
  out[2] = used(gpu) + (512 << 20); /* this version counts what the driver reserves */
  out[1] = out[0] - out[2];
  return 0;
}
int nvmlDeviceGetTemperature(void *handle, int sensor, unsigned *out) {
  CALL("temperature");
  return *out = value(gpu, "temperature", 40), 0;
}
int nvmlDeviceGetClockInfo(void *handle, int clock, unsigned *out) {
  CALL("clock");
  return *out = clock == 2 ? 2619 : value(gpu, "clock", 1980), 0;
}
int nvmlDeviceGetTotalEccErrors(void *handle, int uncorrected, int aggregate, u64 *out) {
  CALL("ecc");
  return *out = uncorrected && !aggregate ? value(gpu, "ecc", 0) : 0, 0;
}
int nvmlDeviceGetUtilizationRates(void *handle, unsigned *out) {
  CALL("utilization");
  return out[0] = value(gpu, "utilization", 0), out[1] = value(gpu, "memory_utilization", 0), 0;
}
READING(CurrPcieLinkWidth, unsigned, "width", 16)
READING(MaxPcieLinkWidth, unsigned, "full_width", 16)
READING(CurrPcieLinkGeneration, unsigned, "generation", 5)
READING(MaxPcieLinkGeneration, unsigned, "top_generation", 5)
int nvmlDeviceGetPcieThroughput(void *handle, int received, unsigned *out) {
  CALL("pcie");
  usleep(20000);
  return *out = value(gpu, received ? "pcie_rx" : "pcie_tx", 0), 0;
}

/* "nvlinks" has a digit for each link: 0 down, 1 up, 2 asleep. */
static int nvlink(int gpu, unsigned link) {
  const char *text = find(gpu, "", "nvlinks");
  return text && link < strcspn(text, "\n") ? text[link] - '0' : -1;
}
int nvmlDeviceGetNvLinkState(void *handle, unsigned link, unsigned *out) {
  CALL("nvlink");
  *out = nvlink(gpu, link) == 1;
  return nvlink(gpu, 0) < 0 ? NOT_SUPPORTED : nvlink(gpu, link) < 0 ? INVALID : 0;
}
int nvmlDeviceGetNvLinkErrorCounter(void *handle, unsigned link, int counter, u64 *out) {
  CALL("nvlink");
  return *out = !link && counter == 1 ? value(gpu, "field59", 0) : 0, 0;
}
READING(PowerUsage, unsigned, "power", 71500)
READING(EnforcedPowerLimit, unsigned, "power_limit", 700000)
READING(ComputeMode, int, "mode", 0)
READING(CurrentClocksThrottleReasons, u64, "throttle", 0)

static int list(void *handle, const char *name, unsigned *count, struct process *out) {
  CALL(name);
  if (getenv("STANDIN_LEDGER") && !strcmp(name, "processes")) {
    struct process all[64];
    unsigned room = *count;
    if ((*count = from_ledger(gpu, all, 64)) > room) return TOO_SMALL;
    return memcpy(out, all, *count * sizeof *all), 0;
  }
  const char *text = find(gpu, "", name); /* "pid:bytes,", repeated */
  unsigned room = *count, pid;
  long long memory;
  int length;
  for (*count = 0; text && *text != '\n' && sscanf(text, "%u:%lld,%n", &pid, &memory, &length) == 2; text += length)
    if ((*count)++ < room) out[*count - 1] = (struct process){pid, memory, -1, -1};
  return *count > room ? TOO_SMALL : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, struct process *out) {
  return list(handle, "processes", count, out);
}

/* torch lists a GPU's processes in its out-of-memory error, through these older calls. */
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **out) {
  return nvmlDeviceGetHandleByIndex_v2(strtol(strchr(address, ':') + 1, NULL, 16) - 0x10, out);
}
int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, u64 (*out)[2]) {
  struct process all[64];
  unsigned room = *count;
  *count = 64, list(handle, "processes", count, all);
  for (unsigned n = 0; n < *count && n < room; n++) out[n][0] = all[n].pid, out[n][1] = all[n].memory;
  return *count > room ? TOO_SMALL : 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return *out = 13000, 0; }

/* The first process has all of the utilisation. */
struct sample { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(void *handle, struct sample *out, unsigned *count, u64 since) {
  CALL("shares");
  unsigned pid = value(gpu, "processes", 0), busy = value(gpu, "utilization", 0);
  if (!pid || !busy) return NOT_FOUND;
  if (out) *out = (struct sample){pid, since + 1, busy};
  return *count = 1, out ? 0 : TOO_SMALL;
}

#ifdef FOR_NVITOP /* it logs a traceback for each function that is missing, which would slow it */
#define UNSUPPORTED(function) int nvml##function(void) { return NOT_SUPPORTED; }
UNSUPPORTED(SystemGetCudaDriverVersion) UNSUPPORTED(DeviceGetEncoderUtilization)
UNSUPPORTED(DeviceGetDecoderUtilization) UNSUPPORTED(DeviceGetFanSpeed)
UNSUPPORTED(DeviceGetPowerManagementLimit) UNSUPPORTED(DeviceGetDisplayActive)
UNSUPPORTED(DeviceGetDriverModel) UNSUPPORTED(DeviceGetPersistenceMode)
UNSUPPORTED(DeviceGetPerformanceState)
#endif

#ifndef OLD_DRIVER
READING(CurrentClocksEventReasons, u64, "throttle", 0)
int nvmlDeviceGetTemperatureV(void *handle, unsigned *out) { return nvmlDeviceGetTemperature(handle, 0, out + 2); }
/* A GPM sample holds its GPU's number and its time. Metrics need two, in the right order. */
int nvmlGpmQueryDeviceSupport(void *handle, unsigned *out) { return out[1] = !!find(gpu_of(handle), "", "gpm2"), 0; }
int nvmlGpmSampleAlloc(u64 **out) { return *out = calloc(2, sizeof(u64)), 0; }
int nvmlGpmSampleGet(void *handle, u64 *out) {
  static _Atomic u64 taken;
  return out[0] = gpu_of(handle), out[1] = ++taken, 0;
}
struct gpm { unsigned version, count; u64 *first, *second; struct { unsigned id, error; double value; void *info[3]; } metrics[]; };
int nvmlGpmMetricsGet(struct gpm *asked) {
  if (!asked->first[1] || asked->first[1] >= asked->second[1]) return INVALID;
  for (unsigned n = 0; n < asked->count; n++) {
    char name[16];
    sprintf(name, "gpm%u", asked->metrics[n].id);
    asked->metrics[n].value = value(asked->first[0], name, 0);
  }
  return 0;
}
READING(MaxMigDeviceCount, unsigned, "mig_slots", 7)
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *out) {
  return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *handle, unsigned *count, void *out) {
  return list(handle, "graphics", count, out);
}
int nvmlDeviceGetNumaNodeId(void *handle, int *out) {
  CALL("numa");
  return (*out = value(gpu, "numa", -1)) < 0 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetGpuFabricInfo(void *handle, unsigned *out) {
  CALL("fabric");
  return out[4] = value(gpu, "fabric_status", 0), out[6] = value(gpu, "fabric", 0), 0;
}

/* "fieldN" is the value of field N. NVLink's data counters grow by "nvlink_kib" a second. */
struct field { unsigned id, scope; long long time, latency; int type, code; long long value; };
int nvmlDeviceGetFieldValues(void *handle, int count, struct field *out) {
  CALL("fields");
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  for (char name[32]; count--; out++) {
    sprintf(name, "field%u", out->id);
    out->value = out->id == 165 ? nvlink(gpu, out->scope) : value(gpu, name, -1);
    if (out->id == 138 || out->id == 139) out->value = value(gpu, "nvlink_kib", 0) * (now.tv_sec + now.tv_nsec / 1e9);
    out->type = 3, out->code = out->value < 0 ? NOT_SUPPORTED : 0;
  }
  return 0;
}
int nvmlDeviceGetMemoryInfo_v2(void *handle, u64 *out) {
  CALL("memory");
  out[1] = value(gpu, "total", 80LL << 30), out[2] = 512 << 20, out[4] = used(gpu);
  out[3] = out[1] - out[2] - out[4];
  return 0;
}
int nvmlDeviceGetRemappedRows(void *handle, unsigned *fixed, unsigned *bad, unsigned *pending, unsigned *failed) {
  CALL("rows");
  *fixed = *bad = 0, *pending = value(gpu, "rows_pending", 0), *failed = value(gpu, "rows_failed", 0);
  return 0;
}
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
  CALL("mig");
  return *current = *pending = value(gpu, "mig", 0) > 0, 0;
}
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned slot, void **out) {
  *out = (void *)(intptr_t)(MIG + slot + 1);
  return slot < value(gpu_of(handle), "mig", 0) ? 0 : NOT_FOUND;
}

/* "xids" is a growing list of "gpu:code,". As with the driver, those from before registration are lost. */
static size_t events_seen;
static const char *events(void) { return find(-1, "", "xids") ?: "\n"; }
int nvmlEventSetCreate(void **set) { return *set = &events_seen, events_seen = strcspn(events(), "\n"), 0; }
int nvmlDeviceRegisterEvents(void *handle, u64 types, void *set) { return failure(gpu_of(handle), "events"); }
int nvmlEventSetWait_v2(void *set, u64 *out, unsigned milliseconds) {
  int gpu, code, length;
  const char *text = events();
  if (events_seen >= strcspn(text, "\n")) return TIMEOUT;
  sscanf(text + events_seen, "%d:%d,%n", &gpu, &code, &length);
  events_seen += length;
  out[0] = gpu + 1, out[1] = 8, out[2] = code;
  return 0;
}
#endif
