using System;
using System.IO;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    /// <summary>A runtime's file callbacks, over <see cref="LoadOptions.OpenFile"/>.</summary>
    internal static unsafe class StreamFiles
    {
        private const int Failed = -1;
        private static readonly inlay_open_callback OpenKeptAlive = Open;
        private static readonly inlay_read_callback ReadKeptAlive = Read;
        private static readonly inlay_close_callback CloseKeptAlive = Close;

        /// <summary><paramref name="user"/> stands for the provider.</summary>
        public static void Install(ref inlay_runtime_config config, IntPtr user)
        {
            config.open_file = Marshal.GetFunctionPointerForDelegate(OpenKeptAlive);
            config.read_file = Marshal.GetFunctionPointerForDelegate(ReadKeptAlive);
            config.close_file = Marshal.GetFunctionPointerForDelegate(CloseKeptAlive);
            config.file_user = user;
        }

        [MonoPInvokeCallback(typeof(inlay_open_callback))]
        private static int Open(IntPtr user, byte* path, int forWriting, IntPtr* file, ulong* size)
        {
            try
            {
                Stream? stream = UserData.Get<Func<string, Stream?>>(user)(Marshal.PtrToStringUTF8((IntPtr)path));
                if (stream == null)
                {
                    return Native.INLAY_FILE_NOT_FOUND;
                }
                *file = UserData.Of(Seekable(stream, size));
                return 0;
            }
            catch (Exception exception) when (exception is FileNotFoundException or DirectoryNotFoundException)
            {
                return Native.INLAY_FILE_NOT_FOUND;
            }
            catch (Exception exception)
            {
                Calls.ThrowAfterCall(exception);
                return Failed;
            }
        }

        /// <summary>Disposes the stream, unless it is the result.</summary>
        private static Stream Seekable(Stream stream, ulong* size)
        {
            Stream? result = null;
            try
            {
                Stream seekable = stream.CanSeek ? stream : new MemoryStream();
                if (seekable != stream)
                {
                    stream.CopyTo(seekable);
                }
                *size = (ulong)seekable.Length;
                return result = seekable;
            }
            finally
            {
                if (result != stream)
                {
                    stream.Dispose();
                }
            }
        }

        [MonoPInvokeCallback(typeof(inlay_read_callback))]
        private static long Read(IntPtr user, IntPtr file, ulong offset, IntPtr bytes, ulong size)
        {
            try
            {
                Stream stream = UserData.Get<Stream>(file);
                stream.Position = (long)offset;
                var rest = new Span<byte>((void*)bytes, (int)size);
                while (!rest.IsEmpty && stream.Read(rest) is int count and > 0)
                {
                    rest = rest.Slice(count);
                }
                return (long)size - rest.Length;
            }
            catch (Exception exception)
            {
                Calls.ThrowAfterCall(exception);
                return Failed;
            }
        }

        [MonoPInvokeCallback(typeof(inlay_close_callback))]
        private static int Close(IntPtr user, IntPtr file, int commit)
        {
            try
            {
                UserData.Get<Stream>(file).Dispose();
                return 0;
            }
            catch (Exception)
            {
                // Nothing was written, and this may be the finalizer's thread, with no caller to tell.
                return Failed;
            }
            finally
            {
                _ = UserData.Free(file);
            }
        }
    }
}
