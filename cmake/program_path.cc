// Built into whatever links kiln::client, which is static and so cannot tell where it came from.

extern "C" [[gnu::weak]] const char* KilnInstalledProgram() { return KILN_INSTALLED_PROGRAM; }
