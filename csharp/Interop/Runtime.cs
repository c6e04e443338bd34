using System;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    /// <summary>Makes an <c>inlay_runtime</c> that keeps the state of its callbacks.</summary>
    internal static unsafe class Runtime
    {
        private static readonly inlay_log_callback LogKeptAlive = Log;

        public static InlayHandle Create(LoadOptions options)
        {
            using var memory = new HostMemory();
            using InlayHandle log = Keep(options.Log), files = Keep(options.OpenFile);
            using InlayHandle loops = Keep(options.ParallelFor == null ? null : new HostLoops(options.ParallelFor));
            inlay_runtime_config config;
            Native.inlay_runtime_config_init(&config, (nuint)sizeof(inlay_runtime_config));
            config.cache_dir = memory.CString(options.CacheFolder, nameof(options.CacheFolder));
            config.library_path = memory.CString(options.LibraryPath, nameof(options.LibraryPath));
            if (!log.IsInvalid)
            {
                config.log = Marshal.GetFunctionPointerForDelegate(LogKeptAlive);
                config.log_user = log.DangerousGetHandle();
            }
            if (!files.IsInvalid)
            {
                StreamFiles.Install(ref config, files.DangerousGetHandle());
            }
            if (!loops.IsInvalid)
            {
                (config.parallel_for, config.parallel_for_user) = (HostLoops.Callback, loops.DangerousGetHandle());
            }
            IntPtr runtime = Native.inlay_runtime_create(&config);
            return InlayHandle.Own(runtime, Native.inlay_runtime_destroy, log, files, loops);
        }

        private static InlayHandle Keep(object? state) =>
            InlayHandle.Adopt(state == null ? IntPtr.Zero : UserData.Of(state), UserData.Free);

        [MonoPInvokeCallback(typeof(inlay_log_callback))]
        private static void Log(IntPtr user, int level, byte* message)
        {
            try
            {
                string text = Marshal.PtrToStringUTF8((IntPtr)message);
                UserData.Get<Action<InlayLogLevel, string>>(user)((InlayLogLevel)level, text);
            }
            catch (Exception exception)
            {
                Calls.ThrowAfterCall(exception);
            }
        }
    }
}
