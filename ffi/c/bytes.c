/* The tools that summarise memory and describe arguments. */
#include <gasnetex.h>

/* FNV-1a. */
uint64_t gasnett_checksum(const void *data, int nbytes) {
  uint64_t sum = 0xCBF29CE484222325;
  for (int i = 0; i < nbytes; i++) sum = (sum ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
  return sum;
}

size_t gasnett_count0s(const void *data, size_t nbytes) {
  size_t zeros = 0;
  for (size_t i = 0; i < nbytes; i++) zeros += ((const uint8_t *)data)[i] == 0;
  return zeros;
}

size_t gasnett_count0s_copy(void *dest, const void *src, size_t nbytes) {
  return nbytes ? gasnett_count0s(memcpy(dest, src, nbytes), nbytes) : 0;
}

/* `names` has a word for each bit from the lowest, each followed by a space. */
static size_t name_bits(char *buffer, uint32_t mask, const char *prefix, const char *names) {
  size_t used = 0;
  if (buffer) *buffer = '\0';
  for (const char *end; (end = strchr(names, ' ')); names = end + 1, mask >>= 1)
    if (mask & 1)
      used += snprintf(buffer ? buffer + used : NULL, buffer ? 32 : 0, "%s%s%.*s", used ? "|" : "",
                       prefix, (int)(end - names), names);
  return used + 1;
}

size_t gasnett_format_dt(char *buffer, uint32_t mask) {
  return name_bits(buffer, mask, "GEX_DT_", "I32 U32 I64 U64 FLT DBL USER ");
}

size_t gasnett_format_op(char *buffer, uint32_t mask) {
  return name_bits(buffer, mask, "GEX_OP_",
                   "AND OR XOR ADD SUB MULT MIN MAX INC DEC SET CAS FAND FOR FXOR FADD FSUB FMULT "
                   "FMIN FMAX FINC FDEC SWAP FCAS GET USER USER_NC ");
}

size_t gasnett_format_ti(char *buffer, uint32_t mask) {
  return name_bits(buffer, mask, "GEX_TI_", "SRCRANK EP ENTRY IS_REQ IS_LONG ");
}

void gasnett_format_memveclist(char *buffer, size_t count, const gex_Memvec_t *list) {
  *buffer = '\0';
  for (size_t i = 0; i < count; i++)
    buffer += sprintf(buffer, "%p+%zu ", list[i].gex_addr, list[i].gex_len);
}

void gasnett_format_addrlist(char *buffer, size_t count, void *const *list, size_t each) {
  buffer += sprintf(buffer, "%zu bytes at each of", each);
  for (size_t i = 0; i < count; i++) buffer += sprintf(buffer, " %p", list[i]);
}

void gasnett_format_putsgets(char *buffer, void *unused, gex_TM_t tm, gex_Rank_t rank, void *dest,
                             const ptrdiff_t *dest_strides, void *src, const ptrdiff_t *src_strides,
                             size_t element, const size_t *count, size_t levels) {
  GASNETT_UNUSED_ARGS2(unused, tm);
  buffer += sprintf(buffer, "rank %" PRIu32 ": %zu bytes from %p to %p", rank, element, src, dest);
  for (size_t i = 0; i < levels; i++)
    buffer += sprintf(buffer, ", %zu times by %td and %td", count[i], src_strides[i],
                      dest_strides[i]);
}
