using System;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    internal static class Spans
    {
        /// <summary>
        /// What to read or pin a span by. On Debian's Mono, a ReadOnlySpan's indexer, enumerator and pinning have other
        /// signatures than in netstandard2.1, and are not found.
        /// </summary>
        public static ref T First<T>(this ReadOnlySpan<T> span) => ref MemoryMarshal.GetReference(span);
    }
}
