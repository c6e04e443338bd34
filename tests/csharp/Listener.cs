using System;

namespace Host
{
    /// <summary>Unlike Progress, it runs inside the call.</summary>
    internal sealed class Listener : IProgress<double>
    {
        private readonly Action<double> onReport;

        public Listener(Action<double> onReport) => this.onReport = onReport;

        public void Report(double value) => onReport(value);
    }
}
