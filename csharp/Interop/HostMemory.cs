using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;
using System.Text;

namespace Inlay.Interop
{
    /// <summary>The strings and arrays that one call's structs point to.</summary>
    internal sealed unsafe class HostMemory : IDisposable
    {
        private static readonly UTF8Encoding Strict = new(false, true);
        private readonly List<IntPtr> blocks = new();

        public T* Array<T>(int count) where T : unmanaged
        {
            IntPtr block = Marshal.AllocHGlobal((IntPtr)(Math.Max(count, 1L) * sizeof(T)));
            blocks.Add(block);
            return (T*)block;
        }

        /// <summary>A string that ends at its NUL, or null.</summary>
        public byte* CString(string? text, string name)
        {
            if (text != null && text.Contains('\0'))
            {
                throw new ArgumentException($"{name} has a NUL character at {text.IndexOf('\0')}; remove it", name);
            }
            return text == null ? null : Text(text, name, out _);
        }

        /// <summary>A string that is passed with its length. <paramref name="index"/> is its place in a list.</summary>
        public byte* Text(string? text, string name, out int length, int? index = null)
        {
            length = ByteCount(text, name, index);
            byte* bytes = Array<byte>(length + 1);
            bytes[Strict.GetBytes(text, new Span<byte>(bytes, length))] = 0;
            return bytes;
        }

        public byte** Texts(IReadOnlyList<string> texts, int count, string name, out ulong* lengths)
        {
            var pointers = (byte**)Array<IntPtr>(count);
            lengths = Array<ulong>(count);
            for (int index = 0; index < count; index++)
            {
                pointers[index] = Text(texts[index], name, out int length, index);
                lengths[index] = (ulong)length;
            }
            return pointers;
        }

        /// <summary>Refuses a text that UTF-8 cannot hold.</summary>
        public static int ByteCount(string? text, string name, int? index)
        {
            string Place() => index == null ? name : $"{name}[{index}]";
            try
            {
                return Strict.GetByteCount(text ?? throw new ArgumentNullException(name, $"{Place()} is null"));
            }
            catch (EncoderFallbackException error)
            {
                string message = $"{Place()} has half of a surrogate pair; cut texts between whole characters";
                throw new ArgumentException(message, name, error);
            }
        }

        public void Dispose()
        {
            blocks.ForEach(Marshal.FreeHGlobal);
            blocks.Clear();
        }
    }
}
