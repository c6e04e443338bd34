using System;
using System.Runtime.InteropServices;
using System.Threading;

namespace Inlay.Interop
{
    /// <summary>The progress callback and the cancel flag of a long call.</summary>
    internal sealed unsafe class Watch : IDisposable
    {
        private static readonly inlay_progress_callback KeptAlive = Report;
        public static readonly IntPtr Callback = Marshal.GetFunctionPointerForDelegate(KeptAlive);

        private readonly IProgress<double>? progress;
        private readonly CancellationToken token;
        private readonly CancellationTokenRegistration registration;

        public Watch(IProgress<double>? progress, CancellationToken token)
        {
            token.ThrowIfCancellationRequested();
            (this.progress, this.token) = (progress, token);
            Flag = (int*)Marshal.AllocHGlobal(sizeof(int));
            *Flag = 0;
            User = UserData.Of(this);
            registration = token.Register(() => Volatile.Write(ref *Flag, 1));
        }

        public int* Flag { get; }

        public IntPtr User { get; }

        /// <summary>Throws for the token, if that is why a call has failed.</summary>
        public void ThrowIfCancelled(InlayException error)
        {
            if (error.Status == InlayStatus.Cancelled)
            {
                token.ThrowIfCancellationRequested();
            }
        }

        public void Dispose()
        {
            // This waits for a thread that is setting the flag.
            registration.Dispose();
            _ = UserData.Free(User);
            Marshal.FreeHGlobal((IntPtr)Flag);
        }

        [MonoPInvokeCallback(typeof(inlay_progress_callback))]
        private static int Report(IntPtr user, long done, long total)
        {
            try
            {
                UserData.Get<Watch>(user).progress?.Report(total == 0 ? 1 : (double)done / total);
                return 0;
            }
            catch (Exception exception)
            {
                Calls.ThrowAfterCall(exception);
                return 1;
            }
        }
    }
}
