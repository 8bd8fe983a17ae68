/* What Debian's builds of LLVM's libraries want of glibc, so that they link with musl. */
#include <stdarg.h>
#include <stdio.h>

int __vfprintf_chk(FILE *file, int level, const char *format, va_list arguments) {
    (void)level;
    return vfprintf(file, format, arguments);
}

int __fprintf_chk(FILE *file, int level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int written = __vfprintf_chk(file, level, format, arguments);
    va_end(arguments);
    return written;
}

int __snprintf_chk(char *text, size_t size, int level, size_t room, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int written = vsnprintf(text, size < room || !level ? size : room, format, arguments);
    va_end(arguments);
    return written;
}
